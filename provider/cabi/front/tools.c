/* What AddressSanitizer and Valgrind need to hear from us. */
#include "front.h"

/*
 * ASan refuses to start behind a preloaded library, in case that hides libc's functions from it. Ours
 * pass each call on to the next definition. A program that has this function too hides ours.
 */
TV_EXPORT __attribute__((no_sanitize_address)) const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

/* Valgrind's client requests, numbered as in valgrind.h. Without it they do nothing, and give 0. */
enum { RUNNING_ON_VALGRIND = 0x1001, CHANGE_ERROR_DISABLEMENT = 0x1801 };

static uintptr_t ask_valgrind(uintptr_t request, uintptr_t argument)
{
	uintptr_t words[6] = { request, argument };

#if defined(__x86_64__)
	uintptr_t answer = 0;

	__asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi; xchgq %%rbx, %%rbx"
			 : "+d"(answer) : "a"(words) : "cc", "memory");
#else
	register uintptr_t answer __asm__("x3") = 0, *pointer __asm__("x4") = words;

	__asm__ volatile("ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61; orr x10, x10, x10"
			 : "+r"(answer) : "r"(pointer) : "cc", "memory");
#endif
	return answer;
}

bool tv_on_valgrind(void)
{
	return ask_valgrind(RUNNING_ON_VALGRIND, 0);
}

void tv_mute_valgrind(bool mute)
{
	static TV_THREAD bool muted;

	if (mute != muted)
		ask_valgrind(CHANGE_ERROR_DISABLEMENT, mute ? 1 : -1);
	muted = mute;
}

/*
 * glibc points only into the middle of the table that it allocates for a thread's variables. So for
 * a thread that is alive at exit, Valgrind calls the table possibly lost unless we point to its start.
 */
void tv_claim_thread_table(void)
{
	enum { ENTRY = 2 * sizeof(void *) };
	static TV_THREAD char *volatile table __attribute__((used));
	char **control_block = __builtin_thread_pointer();

#if defined(__x86_64__)
	table = control_block[1] - ENTRY;
#else
	table = control_block[0] - ENTRY;
#endif
}
