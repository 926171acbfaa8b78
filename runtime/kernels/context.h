#ifndef EVERLITE_CONTEXT_H_
#define EVERLITE_CONTEXT_H_

#include "kernels.h"
#include "operator.h"
#include "pool.h"
#include "tile.h"

// Scratch memory, which only grows.
typedef struct {
  void *allocation;
  size_t bytes;
} Buffer;

typedef struct TensorType TensorType;

enum { MOST_OPERATORS = 6 };

// What LiteRT hands back to an operator.
typedef struct {
  Context *context;
  const Operator *definition;
} Binding;

struct Context {
  Step *step;
  const InstructionSet *instructions;
  Pool *pool;
  int threads;
  Buffer scratch;
  Binding bindings[MOST_OPERATORS];
  int (*get_memory)(void *tensor, void **data);
  int (*get_type)(void *tensor, TensorType *type);
};

enum { ALIGNMENT = 64 };  // bytes

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Takes the next bytes from `base`. With a null base it only counts them.
static inline void *carve(char *base, int64_t *used, int64_t bytes) {
  void *part = base ? base + *used : NULL;
  *used += round_up(bytes, ALIGNMENT);
  return part;
}

static inline void fill(float *row, int64_t from, int64_t to, float value) {
  for (int64_t at = from; at < to; at++) row[at] = value;
}

// Among those that this processor has. Null past the last.
const InstructionSet *available_set(int index);

// Aligned, and with undefined contents. Null if there is no memory.
char *reserve(Buffer *buffer, size_t bytes);

#endif
