/* The short way into the engine, for the calls of the data path. Package standby explains it. */
#include <sys/mman.h>

#include "front.h"

/* The runtime does its own work here, and calls libc. Only the pages that are used take memory. */
enum { STACK = 1 << 18, GUARD = 1 << 16 };

TV_THREAD struct tv_standby tv_standby;
static TV_THREAD char *stack; /* above its guard */

/* Is tv_switch to a new stack, on which it calls run. When that returns, it goes on from *save. */
__attribute__((visibility("hidden"))) void tv_switch_to_new(uintptr_t *save, uintptr_t top, void (*run)(void));

/* Is tv_switch for the engine's side. */
__attribute__((visibility("hidden"))) void tv_switch_back(uintptr_t *save, uintptr_t load);

/*
 * Go needs the default floating-point modes, and may raise the flags. So the program's state waits
 * on its stack. A write that changes a mode is slow, and few programs need one.
 */
#if defined(__x86_64__)
#define SAVE "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi)\n"
#define TAKE_FLOATS "stmxcsr -4(%rsp); mov -4(%rsp), %eax; and $~0x3f, %eax; cmp $0x1f80, %eax; jne 2f\n1:"
#define OTHER_MODES "2: movl $0x1f80, -8(%rsp); ldmxcsr -8(%rsp); jmp 1b\n"
#define GIVE_FLOATS "ldmxcsr -4(%rsp)\n"
#define LOAD "mov %rsi, %rsp\n"
#define RESTORE "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
#define RUN "mov %rdi, %rbx; xor %ebp, %ebp; call *%rdx; mov (%rbx), %rsp\n"
#else
/* Go keeps a frame pointer just below its stack pointer, so only the program's side uses the top 16 bytes. */
#define PAIRS(op) \
	op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
	op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
	op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
#define SAVE "sub sp, sp, 176\n" PAIRS("stp") "mov x9, sp\n str x9, [x0]\n"
#define TAKE_FLOATS "mrs x9, fpcr\n mrs x10, fpsr\n stp x9, x10, [sp, 160]\n cbnz x9, 2f\n1:"
#define OTHER_MODES "2: msr fpcr, xzr\n b 1b\n"
#define GIVE_FLOATS "ldp x9, x10, [sp, 160]\n cbz x9, 3f\n msr fpcr, x9\n3: msr fpsr, x10\n"
#define LOAD "mov sp, x1\n"
#define RESTORE PAIRS("ldp") "add sp, sp, 176\n ret\n"
#define RUN "mov x19, x0\n mov x29, 0\n blr x2\n ldr x9, [x19]\n mov sp, x9\n"
#endif
#define FUNCTION(name, body) \
	".globl " name "\n.hidden " name "\n.type " name ", %function\n.p2align 4\n" name ":\n" body ".size " name ", . - " name "\n"
__asm__(".pushsection .text\n"
	FUNCTION("tv_switch", SAVE TAKE_FLOATS LOAD RESTORE OTHER_MODES)
	FUNCTION("tv_switch_back", SAVE LOAD GIVE_FLOATS RESTORE)
	FUNCTION("tv_switch_to_new", SAVE TAKE_FLOATS LOAD RUN GIVE_FLOATS RESTORE OTHER_MODES)
	".popsection\n");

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
	tv_standby.switcher = (uintptr_t)tv_switch_back;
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
	if (tv_standby.switcher)
		tv_end_standby();
	if (stack)
		munmap(stack - GUARD, GUARD + STACK);
	stack = NULL;
}
