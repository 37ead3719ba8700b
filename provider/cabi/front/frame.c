/* The kernel's signal frame: arch/x86/kernel/signal_64.c and arch/arm64/kernel/signal.c lay it out. */
#include "signals.h"

#if defined(__x86_64__)
#define PC(context) (context)->uc_mcontext.gregs[REG_RIP]
#define SP(context) (context)->uc_mcontext.gregs[REG_RSP]
#define RESULT(context) (context)->uc_mcontext.gregs[REG_RAX]
/* The frame starts with the handler's return address. */
#define CALLER_SP(info, context) ((void)(info), (const char *)(context))
enum { RETURN_ADDRESS = 8, RED_ZONE = 128 };
#elif defined(__aarch64__)
#define PC(context) (context)->uc_mcontext.pc
#define SP(context) (context)->uc_mcontext.sp
#define RESULT(context) (context)->uc_mcontext.regs[0]
#define CALLER_SP(info, context) ((void)(context), (const char *)(info))
enum { RETURN_ADDRESS = 0, RED_ZONE = 0 };
#else
#error "only amd64 and arm64 are supported"
#endif

enum { ALIGNMENT = 64 }; /* of saved vector registers */

uintptr_t tv_interrupted_pc(const ucontext_t *context)
{
	return PC(context);
}

bool tv_interrupted_a_wait(const ucontext_t *context)
{
	return (long)RESULT(context) == -EINTR;
}

bool tv_is_signal_frame(const void *sp, const siginfo_t *info, const ucontext_t *context)
{
	return sp == CALLER_SP(info, context);
}

static bool on_stack(const stack_t *stack, uintptr_t address)
{
	return address - (uintptr_t)stack->ss_sp < stack->ss_size;
}

bool tv_switched_stacks(const ucontext_t *context)
{
	return on_stack(&context->uc_stack, (uintptr_t)context) && !on_stack(&context->uc_stack, SP(context));
}

/* Mends the frame's pointer into itself. */
__attribute__((no_sanitize_address)) static void relocate(ucontext_t *context, ptrdiff_t by)
{
#if defined(__x86_64__)
	if (context->uc_mcontext.fpregs)
		context->uc_mcontext.fpregs = (void *)((uintptr_t)context->uc_mcontext.fpregs + by);
#else
	for (struct _aarch64_ctx *record = (void *)context->uc_mcontext.__reserved; record->magic;
	     record = (void *)((char *)record + record->size))
		if (record->magic == EXTRA_MAGIC)
			((struct extra_context *)record)->datap += by;
#endif
}

/*
 * The frame must move with the handler, since the next signal starts at the top of the signal stack
 * again. If the interrupted stack has no room, the copy faults and the process ends, as it would have.
 */
__attribute__((no_sanitize_address)) void tv_move_frame(tv_handler *handler, int number, siginfo_t *info,
							ucontext_t *context, void *restorer)
{
	uintptr_t start = (uintptr_t)CALLER_SP(info, context) - RETURN_ADDRESS;
	uintptr_t end = ((uintptr_t)context->uc_stack.ss_sp + context->uc_stack.ss_size) & -sizeof(uint64_t);
	ptrdiff_t by = (SP(context) - RED_ZONE - end) & -(uintptr_t)ALIGNMENT;

	relocate(context, by);
	/* The stack pointer moves first, so that nothing is stored below it. */
#if defined(__x86_64__)
	register uintptr_t to_info __asm__("r8") = (uintptr_t)info + by;
	size_t size = end - start;

	(void)restorer;
	__asm__ volatile("mov %%rdi, %%rsp\n\t"
			 "rep movsb\n\t"
			 "mov %%ebx, %%edi\n\t"
			 "mov %%r8, %%rsi\n\t"
			 "jmp *%%rax"
			 :
			 : "D"(start + by), "S"(start), "c"(size), "a"(handler), "b"(number), "r"(to_info), "d"((uintptr_t)context + by)
			 : "memory");
#else
	register uintptr_t x0 __asm__("x0") = number, x1 __asm__("x1") = (uintptr_t)info + by,
			   x2 __asm__("x2") = (uintptr_t)context + by, x3 __asm__("x3") = start, x4 __asm__("x4") = start + by,
			   x5 __asm__("x5") = end, x6 __asm__("x6") = (uintptr_t)restorer, x7 __asm__("x7") = context->uc_mcontext.regs[29],
			   x16 __asm__("x16") = (uintptr_t)handler;

	__asm__ volatile("mov sp, x4\n"
			 "1:\tldr x8, [x3], #8\n\t"
			 "str x8, [x4], #8\n\t"
			 "cmp x3, x5\n\t"
			 "b.lo 1b\n\t"
			 "mov x29, x7\n\t"
			 "mov x30, x6\n\t"
			 "br x16"
			 :
			 : "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x6), "r"(x7), "r"(x16)
			 : "x8", "memory");
#endif
	__builtin_unreachable();
}
