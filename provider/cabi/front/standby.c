/* The short way into the engine, for the calls of the data path. Package standby explains it. */
#include <sys/mman.h>

#include "front.h"

/* The runtime does its own work here, and calls libc. Only the pages that are used take memory. */
enum { STACK = 1 << 18, GUARD = 1 << 16 };

TV_THREAD struct tv_standby tv_standby;
static TV_THREAD char *stack; /* above its guard */

/* Is tv_switch to a new stack, on which it calls run. When that returns, it goes on from *save. */
__attribute__((visibility("hidden"))) void tv_switch_to_new(uintptr_t *save, uintptr_t top, void (*run)(void));

#if defined(__x86_64__)
#define LANDING "endbr64\n"
#define SAVE "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp\n"
#define RESTORE "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
#define RUN "mov %rdi, %rbx; xor %ebp, %ebp; call *%rdx; mov (%rbx), %rsp\n"
#else
/* Go keeps a frame pointer just below its stack pointer, so the top 16 bytes are left alone. */
#define PAIRS(op) \
	op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
	op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
	op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
#define LANDING "hint 34\n" /* bti c */
#define SAVE "sub sp, sp, 176\n" PAIRS("stp") "mov x9, sp\n str x9, [x0]\n mov sp, x1\n"
#define RESTORE PAIRS("ldp") "add sp, sp, 176\n ret\n"
#define RUN "mov x19, x0\n mov x29, 0\n blr x2\n ldr x9, [x19]\n mov sp, x9\n"
#endif
#define FUNCTION(name, body) \
	".globl " name "\n.hidden " name "\n.type " name ", %function\n.p2align 4\n" name ":\n" LANDING body ".size " name ", . - " name "\n"
__asm__(".pushsection .text\n" FUNCTION("tv_switch", SAVE RESTORE) FUNCTION("tv_switch_to_new", SAVE RUN RESTORE) ".popsection\n");

static void serve(void)
{
	tv_engine.stand_by(&tv_standby);
}

void tv_begin_standby(void)
{
	/* Valgrind takes a switch to a stack that lies close by for a very large frame. */
	if (!stack && !tv_on_valgrind())
		stack = tv_map_stack(STACK, GUARD);
	if (!stack) {
		serve();
		return;
	}
	tv_standby.switcher = (uintptr_t)tv_switch;
	tv_switch_to_new(&tv_standby.program, (uintptr_t)stack + STACK, serve);
}

void tv_end_standby(void)
{
	tv_standby.call = TV_LEAVE;
	tv_switch(&tv_standby.program, tv_standby.engine);
	tv_standby.switcher = 0;
}

void tv_free_standby(void)
{
	if (tv_standby.switcher && !tv_enter(tv_generation)) {
		tv_end_standby();
		tv_leave();
	}
	if (stack && !tv_standby.switcher) {
		munmap(stack - GUARD, GUARD + STACK);
		stack = NULL;
	}
}
