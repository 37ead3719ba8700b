#include "textflag.h"

TEXT ·orderStores(SB), NOSPLIT|NOFRAME, $0-0
	DMB	$0xA // ISHST
	RET
