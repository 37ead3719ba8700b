#include "textflag.h"

TEXT ·transfer(SB), NOSPLIT|NOFRAME, $0-24
	MOVD	save+0(FP), R0
	MOVD	load+8(FP), R1
	MOVD	fn+16(FP), R16
	JMP	(R16)
	CALL	room<>(SB) // never reached: it has the linker check that the stack has this room

TEXT room<>(SB), NOSPLIT, $200-0
	RET
