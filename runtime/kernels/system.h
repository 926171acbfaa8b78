// All that the kernels need of the operating system and the C library.

#ifndef EVERLITE_SYSTEM_H_
#define EVERLITE_SYSTEM_H_

#include <stddef.h>
#include <stdint.h>

#if __STDC_HOSTED__
#include <math.h>
#include <stdlib.h>
#include <string.h>
#else  // the Android app is built with no NDK, so with no headers
void *malloc(size_t bytes);
void *calloc(size_t count, size_t bytes);
void free(void *memory);
float exp2f(float x);
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define sqrtf __builtin_sqrtf
#endif

enum { HAS_AVX2 = 1, HAS_AVX512_VNNI = 2, HAS_DOT_PRODUCT = 4, HAS_AVX_VNNI = 8 };

int processor_features(void);

typedef struct {
  void (*run)(void *argument);
  void *argument;
  void *handle;
} Thread;

// Whether it started. The structure must stay where it is until it is joined.
int thread_start(Thread *thread);
void thread_join(Thread *thread);
void thread_yield(void);

typedef struct {
  void *storage[4];
} Semaphore;

int semaphore_create(Semaphore *semaphore);
void semaphore_destroy(Semaphore *semaphore);
void semaphore_post(Semaphore *semaphore);
void semaphore_wait(Semaphore *semaphore);

#endif
