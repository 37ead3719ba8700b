#include "textflag.h"

// func copyLines(to, from []byte)
TEXT ·copyLines(SB), NOSPLIT, $0-48
	MOVQ to_base+0(FP), DI
	MOVQ from_base+24(FP), SI
	MOVQ from_len+32(FP), CX
	SHRQ $3, CX
	REP; MOVSQ
	RET

// func streamLines(to, from []byte)
TEXT ·streamLines(SB), NOSPLIT, $0-48
	MOVQ to_base+0(FP), DI
	MOVQ from_base+24(FP), SI
	MOVQ from_len+32(FP), CX
	SHRQ $6, CX
	JZ   done

line:
	MOVOA  0(SI), X0
	MOVOA  16(SI), X1
	MOVOA  32(SI), X2
	MOVOA  48(SI), X3
	MOVNTO X0, 0(DI)
	MOVNTO X1, 16(DI)
	MOVNTO X2, 32(DI)
	MOVNTO X3, 48(DI)
	ADDQ   $64, SI
	ADDQ   $64, DI
	DECQ   CX
	JNZ    line
	SFENCE

done:
	RET
