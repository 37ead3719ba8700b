#include "textflag.h"

TEXT ·transfer(SB), NOSPLIT|NOFRAME, $0-24
	MOVQ	save+0(FP), DI
	MOVQ	load+8(FP), SI
	MOVQ	fn+16(FP), AX
	JMP	AX
