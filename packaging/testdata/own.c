/* An image's own library, or with MAIN its program, which needs no libibverbs. */
#include <stdio.h>

#ifdef MAIN
int main(void)
#else
__attribute__((constructor)) static int greet(void)
#endif
{
	return puts(GREETING) < 0 || fflush(stdout);
}
