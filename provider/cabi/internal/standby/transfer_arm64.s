#include "textflag.h"

TEXT ·transfer(SB), NOSPLIT|NOFRAME, $0-24
	MOVD	save+0(FP), R0
	MOVD	load+8(FP), R1
	MOVD	fn+16(FP), R16
	JMP	(R16)
