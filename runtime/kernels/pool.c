#include "pool.h"

#include "system.h"

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define FETCH_ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_SEQ_CST)
#define EXCHANGE(place, value) __atomic_exchange_n(&(place), value, __ATOMIC_SEQ_CST)

enum {
  SPINS = 1 << 13,  // about a fifth of a millisecond
  SPINS_BETWEEN_YIELDS = 1 << 9,
  WAKING_FACTOR = 16,  // a helper that spins is worth a job so many times smaller
};

typedef struct {
  int64_t next;  // its share of the tasks; neighbouring tasks read neighbouring memory
  int64_t end;
  Pool *pool;
  int index;
  int asleep;  // whether it needs a post
  Thread thread;
  Semaphore wake;
  char padding[64];  // keeps the counters in cache lines of their own
} Worker;

struct Pool {
  int threads;
  int started;  // workers, with the caller
  int stopping;
  int spins;
  unsigned round;  // counts the jobs
  int open;    // how many workers the job has; 0 between jobs
  int inside;  // helpers that may be reading the job
  TaskFunction function;
  const void *job;
  Worker workers[];
};

static void take_tasks(Pool *pool, int index, int workers) {
  for (int turn = 0; turn < workers; turn++) {
    Worker *owner = &pool->workers[(index + turn) % workers];
    for (int64_t task = FETCH_ADD(owner->next, 1); task < owner->end; task = FETCH_ADD(owner->next, 1)) {
      pool->function(pool->job, task, index);
    }
  }
}

static void spin_once(int spins) {
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
  if (spins % SPINS_BETWEEN_YIELDS == SPINS_BETWEEN_YIELDS - 1) thread_yield();
}

static void wait_for_job(Worker *worker, unsigned last_round) {
  Pool *pool = worker->pool;
  for (int spins = 0; spins < LOAD(pool->spins); spins++) {
    if (LOAD(pool->round) != last_round) return;
    spin_once(spins);
  }
  STORE(worker->asleep, 1);
  if (LOAD(pool->round) != last_round && EXCHANGE(worker->asleep, 0)) return;  // no post is coming
  semaphore_wait(&worker->wake);
}

static void help(void *argument) {
  Worker *worker = argument;
  Pool *pool = worker->pool;
  for (;;) {
    unsigned round = LOAD(pool->round);
    if (LOAD(pool->stopping)) return;
    FETCH_ADD(pool->inside, 1);
    int workers = LOAD(pool->open);
    if (worker->index < workers) take_tasks(pool, worker->index, workers);
    FETCH_ADD(pool->inside, -1);
    wait_for_job(worker, round);
  }
}

static int start_helper(Pool *pool) {
  Worker *worker = &pool->workers[pool->started];
  worker->pool = pool;
  worker->index = pool->started;
  worker->thread = (Thread){.run = help, .argument = worker};
  if (!semaphore_create(&worker->wake)) return 0;
  if (!thread_start(&worker->thread)) {
    semaphore_destroy(&worker->wake);
    return 0;
  }
  pool->started++;
  return 1;
}

Pool *pool_create(int threads) {
  Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(Worker));
  if (!pool) return NULL;
  pool->threads = threads;
  pool->started = 1;
  return pool;
}

void pool_destroy(Pool *pool) {
  STORE(pool->stopping, 1);
  FETCH_ADD(pool->round, 1);
  for (int index = 1; index < pool->started; index++) {
    Worker *worker = &pool->workers[index];
    semaphore_post(&worker->wake);
    thread_join(&worker->thread);
    semaphore_destroy(&worker->wake);
  }
  free(pool);
}

void pool_run(Pool *pool, TaskFunction function, const void *job, int64_t tasks, int64_t threads) {
  if (threads > tasks) threads = tasks;
  while (pool->started < threads && pool->started < pool->threads) {
    if (!start_helper(pool)) pool->threads = pool->started;
  }
  int workers = threads < pool->started ? (int)threads : pool->started;
  if (workers < 2) {
    for (int64_t task = 0; task < tasks; task++) function(job, task, 0);
    return;
  }
  pool->function = function;
  pool->job = job;
  for (int index = 0; index < workers; index++) {
    pool->workers[index].next = tasks * index / workers;
    pool->workers[index].end = tasks * (index + 1) / workers;
  }
  STORE(pool->open, workers);
  FETCH_ADD(pool->round, 1);
  for (int index = 1; index < workers; index++) {
    Worker *worker = &pool->workers[index];
    if (EXCHANGE(worker->asleep, 0)) semaphore_post(&worker->wake);
  }
  take_tasks(pool, 0, workers);
  STORE(pool->open, 0);
  for (int spins = 0; LOAD(pool->inside); spins = (spins + 1) % SPINS) spin_once(spins);
}

void pool_allow_spinning(Pool *pool) {
  if (!pool->spins) STORE(pool->spins, SPINS);
}

int64_t pool_threads_for(const Pool *pool, int64_t cost, int64_t waking_cost) {
  return 1 + cost * (pool->spins ? WAKING_FACTOR : 1) / waking_cost;
}
