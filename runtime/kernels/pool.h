// Runs numbered tasks on the caller and some helper threads.

#ifndef EVERLITE_POOL_H_
#define EVERLITE_POOL_H_

#include <stdint.h>

typedef struct Pool Pool;

// `worker` is below the pool's count of threads, and no two tasks with the same one run at once.
typedef void (*TaskFunction)(const void *job, int64_t task, int worker);

// The helpers start when they are first wanted. Null if there is no memory.
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);

// Returns when all tasks are done, by at most `threads` threads. The caller takes whatever no helper has begun, so a
// helper that is late, could not start, or was left behind by fork() costs nothing.
void pool_run(Pool *pool, TaskFunction function, const void *job, int64_t tasks, int64_t threads);

// Has idle helpers spin for a moment before they sleep. It is only for a graph in which XNNPACK has one thread.
void pool_allow_spinning(Pool *pool);

// How many threads a job of `cost` is worth, if it takes `waking_cost` to pay for waking one.
int64_t pool_threads_for(const Pool *pool, int64_t cost, int64_t waking_cost);

#endif
