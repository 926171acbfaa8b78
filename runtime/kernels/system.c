#include "system.h"

#if defined(_WIN32)
#include <windows.h>
#elif defined(__APPLE__)
#include <pthread.h>
#include <sched.h>
#elif __STDC_HOSTED__
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/auxv.h>
#else
typedef long pthread_t;
typedef Semaphore sem_t;
enum { AT_HWCAP = 16 };
int pthread_create(pthread_t *thread, const void *attributes, void *(*run)(void *), void *argument);
int pthread_join(pthread_t thread, void **result);
int sched_yield(void);
int sem_init(sem_t *semaphore, int shared, unsigned value);
int sem_destroy(sem_t *semaphore);
int sem_post(sem_t *semaphore);
int sem_wait(sem_t *semaphore);
unsigned long getauxval(unsigned long type);
#endif

// The processor.

#if defined(__x86_64__)
#include <cpuid.h>

int processor_features(void) {
  enum { AVX_STATE = 0x06, AVX512_STATE = 0xe6 };  // the registers that the system must save
  enum { AVX_VNNI_BIT = 1 << 4 };
  unsigned a, b, c, d;
  __cpuid(1, a, b, c, d);
  if (!(c & bit_OSXSAVE) || !(c & bit_FMA) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if ((saved & AVX_STATE) != AVX_STATE || !(b & bit_AVX2)) return 0;
  unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  int features = HAS_AVX2;
  if ((saved & AVX512_STATE) == AVX512_STATE && (b & avx512) == avx512 && c & bit_AVX512VNNI) {
    features |= HAS_AVX512_VNNI;
  }
  if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & AVX_VNNI_BIT) features |= HAS_AVX_VNNI;
  return features;
}
#elif defined(__aarch64__) && defined(_WIN32)
int processor_features(void) {
  enum { DOT_PRODUCT_FEATURE = 43 };
  return IsProcessorFeaturePresent(DOT_PRODUCT_FEATURE) ? HAS_DOT_PRODUCT : 0;
}
#elif defined(__aarch64__) && defined(__APPLE__)
int processor_features(void) { return HAS_DOT_PRODUCT; }  // every Apple silicon Mac
#elif defined(__aarch64__)
int processor_features(void) {
  enum { DOT_PRODUCT_BIT = 1 << 20 };
  return getauxval(AT_HWCAP) & DOT_PRODUCT_BIT ? HAS_DOT_PRODUCT : 0;
}
#else
int processor_features(void) { return 0; }
#endif

// Threads.

#ifdef _WIN32
static DWORD WINAPI enter(void *argument) {
  Thread *thread = argument;
  thread->run(thread->argument);
  return 0;
}

int thread_start(Thread *thread) {
  thread->handle = CreateThread(NULL, 0, enter, thread, 0, NULL);
  return thread->handle != NULL;
}

void thread_join(Thread *thread) {
  WaitForSingleObject(thread->handle, INFINITE);
  CloseHandle(thread->handle);
}

void thread_yield(void) { SwitchToThread(); }
#else
static void *enter(void *argument) {
  Thread *thread = argument;
  thread->run(thread->argument);
  return NULL;
}

int thread_start(Thread *thread) {
  pthread_t handle;
  if (pthread_create(&handle, NULL, enter, thread)) return 0;
  thread->handle = (void *)handle;
  return 1;
}

void thread_join(Thread *thread) { pthread_join((pthread_t)thread->handle, NULL); }

void thread_yield(void) { sched_yield(); }
#endif

// Semaphores.

#if defined(_WIN32)
int semaphore_create(Semaphore *semaphore) {
  semaphore->storage[0] = CreateSemaphoreW(NULL, 0, MAXLONG, NULL);
  return semaphore->storage[0] != NULL;
}

void semaphore_destroy(Semaphore *semaphore) { CloseHandle(semaphore->storage[0]); }
void semaphore_post(Semaphore *semaphore) { ReleaseSemaphore(semaphore->storage[0], 1, NULL); }
void semaphore_wait(Semaphore *semaphore) { WaitForSingleObject(semaphore->storage[0], INFINITE); }
#elif defined(__APPLE__)  // it has no unnamed POSIX semaphores, and Dispatch's abort in a forked child
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t posted;
  int value;
} Counter;

int semaphore_create(Semaphore *semaphore) {
  Counter *counter = malloc(sizeof *counter);
  if (!counter) return 0;
  *counter = (Counter){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
  semaphore->storage[0] = counter;
  return 1;
}

void semaphore_destroy(Semaphore *semaphore) {
  Counter *counter = semaphore->storage[0];
  pthread_cond_destroy(&counter->posted);
  pthread_mutex_destroy(&counter->mutex);
  free(counter);
}

void semaphore_post(Semaphore *semaphore) {
  Counter *counter = semaphore->storage[0];
  pthread_mutex_lock(&counter->mutex);
  counter->value++;
  pthread_cond_signal(&counter->posted);
  pthread_mutex_unlock(&counter->mutex);
}

void semaphore_wait(Semaphore *semaphore) {
  Counter *counter = semaphore->storage[0];
  pthread_mutex_lock(&counter->mutex);
  while (!counter->value) pthread_cond_wait(&counter->posted, &counter->mutex);
  counter->value--;
  pthread_mutex_unlock(&counter->mutex);
}
#else
_Static_assert(sizeof(sem_t) <= sizeof(Semaphore), "a Semaphore holds a sem_t");

int semaphore_create(Semaphore *semaphore) { return !sem_init((sem_t *)semaphore, 0, 0); }
void semaphore_destroy(Semaphore *semaphore) { sem_destroy((sem_t *)semaphore); }
void semaphore_post(Semaphore *semaphore) { sem_post((sem_t *)semaphore); }

void semaphore_wait(Semaphore *semaphore) {
  while (sem_wait((sem_t *)semaphore)) continue;  // a signal interrupted it
}
#endif
