/* How the front's files reach the engine. */
#ifndef TV_FRONT_H
#define TV_FRONT_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

#include "../abi.h"

/* Everything else is hidden. symbols.txt gives an exported name its version, if it has one. */
#define TV_EXPORT __attribute__((visibility("default")))

#define TV_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* The definition of a libc function that ours hides. It is NULL if this libc is too old to have one. */
#define TV_REAL(name) \
	({ \
		static void *found_; \
		(__typeof__(name) *)tv_real(&found_, #name); \
	})
void *tv_real(void **cache, const char *name);

/* The calls of the loaded engine. Use them through TV_ENGINE. */
#define TV_FIELD(name, parameters) int(*name) parameters;
extern struct tv_engine {
	TV_CALLS(TV_FIELD)
} tv_engine;

/*
 * Grows in the child of each fork that leaves an engine behind. The Go runtime does not survive
 * a fork, so an object of an older generation can only be refused.
 */
extern unsigned tv_generation;

/* Loads the engine unless this process has one. Returns 0, or an errno after saying why not. */
int tv_load(void);
bool tv_loaded(void);

/* A thread's variable that a signal handler may use: reaching it never allocates. */
#define TV_THREAD __thread __attribute__((tls_model("initial-exec")))

/*
 * TV_UNCHECKED is TV_IN_C after the thread's signal mask or signal stack may have changed. The
 * runtime's own threads are always TV_IN_GO, and have tv_runtime_thread set.
 */
enum tv_place { TV_NEW_THREAD, TV_IN_C, TV_IN_GO, TV_UNCHECKED };
extern TV_THREAD volatile unsigned char tv_place;
extern TV_THREAD bool tv_runtime_thread;
int tv_enter_slowly(void);

/* Returns the lowest address of a new stack, which has a guard below it, or NULL. */
char *tv_map_stack(size_t size, size_t guard);

/* Whether signals are waiting for this thread's verb to return. */
extern TV_THREAD volatile bool tv_holding;
void tv_leave_slowly(void);

/* Readies this thread for a call on an object of the given generation. Returns 0 or an errno. */
static inline int tv_enter(unsigned generation)
{
	if (__builtin_expect(generation != tv_generation, 0))
		return EIO;
	if (__builtin_expect(tv_place != TV_IN_C, 0))
		return tv_enter_slowly();
	tv_place = TV_IN_GO;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	return 0;
}

static inline void tv_leave(void)
{
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	tv_place = TV_IN_C;
	if (__builtin_expect(tv_holding, 0))
		tv_leave_slowly();
}

static inline struct tv_context *tv_context(struct ibv_context *context)
{
	return (struct tv_context *)((char *)context - offsetof(struct tv_context, verbs.context));
}

/* Whether the context came from the parent of a fork. Its mutexes may be held for ever. */
static inline bool tv_inherited(struct ibv_context *context)
{
	return tv_context(context)->generation != tv_generation;
}

/* Sets errno too when rc is not 0: callers differ in which of the two they read. */
static inline int tv_result(int rc)
{
	if (rc)
		errno = rc;
	return rc;
}

/* standby.c. While the thread stands by, it has a switcher, and only hot calls may enter the engine. */
extern TV_THREAD struct tv_standby tv_standby;
__attribute__((visibility("hidden"))) void tv_switch(uintptr_t *save, uintptr_t load);
void tv_begin_standby(void);
void tv_end_standby(void);

/* Comes before the runtime lets go of a thread that is ending. */
void tv_free_standby(void);

/* Makes a hot call, between tv_enter and tv_leave. */
static inline void tv_ring(enum tv_hot_call call, void *argument)
{
	tv_standby.call = call;
	tv_standby.argument = argument;
	if (TV_UNLIKELY(!tv_standby.switcher))
		tv_begin_standby();
	else
		tv_switch(&tv_standby.program, tv_standby.engine);
}

/* TV_CALL for a hot call. */
static inline int tv_hot_call(struct ibv_context *context, enum tv_hot_call call, void *argument, void *second)
{
	int rc = tv_enter(tv_context(context)->generation);

	if (!rc) {
		tv_standby.second = second;
		tv_standby.result = 0;
		tv_ring(call, argument);
		rc = tv_standby.result;
		tv_leave();
	}
	return tv_result(rc);
}

/* Makes any other call, between tv_enter and tv_leave. */
#define TV_ENGINE(name, ...) (tv_standby.switcher ? tv_end_standby() : (void)0, tv_engine.name(__VA_ARGS__))

#define TV_CALL_AT(generation, name, ...) \
	({ \
		int rc_ = tv_enter(generation); \
		if (!rc_) { \
			rc_ = TV_ENGINE(name, __VA_ARGS__); \
			tv_leave(); \
		} \
		tv_result(rc_); \
	})

/* check.c. Under check, the engine hears where the program has called each verb. */
extern bool tv_checking;
void tv_begin_check(struct verbs_context *verbs);
void tv_check_batches(struct ibv_qp_ex *qp);
void tv_note_caller(struct ibv_context *context);
#define TV_NOTE_CALLER(context) (TV_UNLIKELY(tv_checking) ? tv_note_caller(context) : (void)0)

/* Calls the engine about an object of a struct ibv_context. Gives 0 or an errno. */
#define TV_CALL(context, name, ...) (TV_NOTE_CALLER(context), TV_CALL_AT(tv_context(context)->generation, name, __VA_ARGS__))

/* Calls the engine about no object, and loads it first if need be. */
#define TV_CALL_LOADING(name, ...) (tv_result(tv_load()) ?: TV_CALL_AT(tv_generation, name, __VA_ARGS__))

/* Has the engine log why the front refuses a call. Returns code, which is also put in errno. */
int tv_refuse(struct ibv_context *context, const char *verb, int code, const char *reason);

/* Returns object when rc is 0. Otherwise frees it, sets errno and returns NULL. */
void *tv_created(void *object, int rc);

/* Frees object when rc is 0. Returns rc. */
int tv_destroyed(void *object, int rc);

/* signals.c: from now on, no handler of the program's runs on a goroutine's stack. */
void tv_guard_handlers(void);

/* host.c: comes before the runtime has threads. */
void tv_find_thread_count(void);

/* tools.c */
bool tv_on_valgrind(void);

/* Stops or resumes Valgrind's reports about this thread. It cannot follow Go's stacks. */
void tv_mute_valgrind(bool mute);

/* Keeps a thread that never ends from looking like a leak. */
void tv_claim_thread_table(void);

/* mailbox.c: empties the mailbox for a new engine, and makes this process its owner. */
struct tv_mailbox *tv_open_mailbox(void);

/* Whether the engine is this very process's. The child of vfork or clone runs no fork handler. */
bool tv_is_owner(void);

/* unmap.c: gives the value of a call that does what the system call with this number and these arguments does. */
#define TV_MAPPING(call, system_call, ...) \
	({ \
		struct tv_loss loss_ = { .number = system_call, .args = { __VA_ARGS__ } }; \
		uint64_t blocked_ = tv_before_mapping(&loss_); \
		__auto_type value_ = call; \
		tv_after_mapping(&loss_, (long)value_, blocked_); \
		value_; \
	})
uint64_t tv_before_mapping(struct tv_loss *loss);
void tv_after_mapping(struct tv_loss *loss, long value, uint64_t blocked);

/* rdma_cm.c: the event channels of librdmacm. */
int tv_open_cm(int flags);

/* events.c: waits until the program has acknowledged every event handed out for an object. */
void tv_await_acks(struct ibv_context *context, pthread_mutex_t *mutex, pthread_cond_t *cond,
		   const uint32_t *handed_out, const uint32_t *acknowledged);

/* The operations that the header's inline functions call through the context. */
void tv_set_query_ops(struct verbs_context *verbs);
void tv_set_memory_ops(struct verbs_context *verbs);
void tv_set_cq_ops(struct verbs_context *verbs);
void tv_set_qp_ops(struct verbs_context *verbs);
void tv_set_xrc_ops(struct verbs_context *verbs);
void tv_set_ethernet_ops(struct verbs_context *verbs);
void tv_set_post_ops(struct verbs_context *verbs);
int tv_post_wq_recv(struct ibv_wq *wq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* batch.c: ibv_wr_*. */
void tv_set_batch_ops(struct ibv_qp_ex *qp);

#endif
