#include "textflag.h"

TEXT ·transfer(SB), NOSPLIT|NOFRAME, $0-24
	MOVQ	save+0(FP), DI
	MOVQ	load+8(FP), SI
	MOVQ	fn+16(FP), AX
	JMP	AX
	CALL	room<>(SB) // never reached: it has the linker check that the stack has this room

TEXT room<>(SB), NOSPLIT, $200-0
	RET
