#ifndef EVERLITE_CONTEXT_H_
#define EVERLITE_CONTEXT_H_

#include "kernels.h"
#include "pool.h"
#include "tile.h"

// Scratch memory, which only grows.
typedef struct {
  void *allocation;
  size_t bytes;
} Buffer;

typedef struct TensorType TensorType;

struct Context {
  Step *step;
  const InstructionSet *instructions;
  Pool *pool;
  int threads;
  Buffer scratch;
  int (*get_memory)(void *tensor, void **data);
  int (*get_type)(void *tensor, TensorType *type);
};

enum { ALIGNMENT = 64 };  // bytes

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Aligned, and with undefined contents. Null if there is no memory.
char *reserve(Buffer *buffer, size_t bytes);

#endif
