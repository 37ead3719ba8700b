#include "textflag.h"

// func copyLines(to, from []byte)
TEXT ·copyLines(SB), NOSPLIT, $0-48
	MOVQ to_base+0(FP), DI
	MOVQ from_base+24(FP), SI
	MOVQ from_len+32(FP), CX
	SHRQ $3, CX
	REP; MOVSQ
	RET
