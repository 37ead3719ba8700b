/* The engine neither obeys nor changes the program's rounding, flushing, traps and flags. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>

#include "pair.h"

/* Neither fenv.h nor every processor has a way to set flush-to-zero and traps, or to read all of the state. */
#if defined(__x86_64__)
#define FLUSH_TO_ZERO() __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040)
#define STATE() __builtin_ia32_stmxcsr()
#else
#define FLUSH_TO_ZERO() __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24)
#define STATE() ((uint64_t)__builtin_aarch64_get_fpcr() << 32 | __builtin_aarch64_get_fpsr())
#endif

static struct pair p;

/* Makes enough garbage for the collector to run, on this thread too. */
static void *work(void *unused)
{
	uint64_t state = STATE();

	if (!p.context)
		p = connected_pair(64);
	for (int i = 0; i < 100; i++) {
		struct ibv_cq *cq = ibv_create_cq(p.context, 4096, NULL, NULL, 0);

		MUST(cq && !ibv_destroy_cq(cq) && !ibv_close_device(ibv_open_device(p.context->device)));
		MUST(STATE() == state);
		copy_once(&p, 32);
		MUST(STATE() == state);
	}
	return unused;
}

/* The data path starts in one state, and goes on in another. */
static void change(int rounding, int raised)
{
	copy_once(&p, 32);
	fesetround(rounding);
	feraiseexcept(raised);
	uint64_t state = STATE();
	copy_once(&p, 32);
	MUST(STATE() == state);
	work(NULL);
}

int main(void)
{
	pthread_t thread;

	feenableexcept(FE_ALL_EXCEPT);
	fesetround(FE_UPWARD);
	FLUSH_TO_ZERO();
	work(NULL);
	MUST(!pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, NULL));
	fesetenv(FE_DFL_ENV);
	change(FE_TONEAREST, 0);
	change(FE_DOWNWARD, FE_DIVBYZERO);
}
