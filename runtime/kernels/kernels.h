// everlite's kernels: what XNNPACK cannot do, as LiteRT custom operators. docs/kernels.md describes them.
//
// The KV cache is not a tensor of the graph. The host describes it in a Step, and the kernels read it in place.
// Every field of a Step has 64 bits, so that Python and Java can write one as a row of integers.

#ifndef EVERLITE_KERNELS_H_
#define EVERLITE_KERNELS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EVERLITE_API __declspec(dllexport)
#else
#define EVERLITE_API __attribute__((visibility("default")))
#endif

_Static_assert(sizeof(void *) == sizeof(int64_t), "a Step holds addresses in fields of 64 bits");

enum { EVERLITE_ABI = 1 };  // changes with any structure or function here
enum { MOST_RUNS = 3 };     // the attention sinks, and a ring that has wrapped

typedef enum { SUCCESS, BAD_SHAPE, OUT_OF_MEMORY } Status;

// Consecutive tokens in consecutive slots.
typedef struct {
  int64_t position;  // of the first
  int64_t slot;
  int64_t count;
} Run;

// One sequence's slots, for the layers that share a window. The keys of all layers come first, then their values.
typedef struct {
  char *values;           // int8 or float32 [2 * layers, heads, slots, head size]
  int64_t values_stride;  // bytes, along the first axis
  char *scales;           // float32 [2 * layers, heads, slots], or null for float32; a value is integer * scale / 127
  int64_t scales_stride;
  int64_t slots;
} Cache;

// One sequence's part of a step.
typedef struct {
  Cache cache;
  int64_t first_row;
  int64_t rows;
  int64_t position;       // of its first row
  const int64_t *depths;  // [rows], positions after that
  const float *own_mask;  // [rows, rows], added to the scores between its own rows; null if all see all
  Run runs[MOST_RUNS];    // what its rows see of the cache, but for their windows
} Sequence;

// One of the KV states that a manifest declares.
typedef struct {
  int64_t layers;
  int64_t heads;
  int64_t head_size;
  int64_t is_int8;
  int64_t window;             // 0 for none
  float *new_rows;            // receives [step's rows, 2 * layers, heads, head size]; null if the step does not use it
  const Sequence *sequences;  // in the order of their rows
} State;

// One sequence's recurrent state: matrices as they stood at a checkpoint, and the rows that it has read since.
typedef struct {
  const float *matrices;  // [scan layers, heads, key size, value size]
  const float *inputs;    // [convolution layers, taps - 1 + capacity, width]; the first came before the checkpoint
  const float *keys;      // [scan layers, key heads, capacity, key size]
  const float *deltas;    // [scan layers, heads, capacity, value size]
  const float *decays;    // [scan layers, heads, capacity]
  int64_t capacity;
  int64_t length;  // rows
} Log;

// One sequence's part of a step, for its recurrent layers.
typedef struct {
  Log log;
  int64_t first_row;
  int64_t rows;
  const int64_t *parents;  // [rows], the row that each follows; -1 for the first
} LogPart;

// The recurrent layers that a manifest declares. It is all zeros if there are none.
typedef struct {
  int64_t convolution_layers;
  int64_t width;
  int64_t taps;
  int64_t scan_layers;
  int64_t heads;
  int64_t key_heads;
  int64_t key_size;
  int64_t value_size;
  // These receive the step's rows for the logs. Each is null if the step does not use it.
  float *new_inputs;     // [step's rows, convolution layers, width]
  float *new_keys;       // [step's rows, scan layers, key heads, key size]
  float *new_deltas;     // [step's rows, scan layers, heads, value size]
  float *new_decays;     // [step's rows, scan layers, heads]
  const LogPart *parts;  // in the order of their rows
} Recurrence;

typedef struct {
  int64_t status;  // LiteRT ignores what an operator returns, so a failure is left here
  int64_t rows;    // those of no sequence get zeros
  int64_t sequence_count;
  int64_t state_count;
  const State *states;
  const Recurrence *recurrence;
} Step;

enum { NO_COLUMN = -1 };  // for k and v in cross-attention, whose rows see the cache alone and add nothing to it

// A constant input of the operator.
typedef struct {
  int32_t state;
  int32_t layer;       // among those of the state
  int32_t columns[3];  // where q, k and v start in their inputs, which may be one tensor. See NO_COLUMN
  float epsilons[2];   // of an RMS norm over each head of q and of k; negative for none
} Settings;

typedef struct {
  float *data;
  int64_t rows;
  int64_t columns;
} Matrix;

// One layer's attention. Each head of q and k is normalised, multiplied by its gains, and rotated.
typedef struct {
  Settings settings;
  Matrix inputs[3];  // q, k and v
  Matrix gains[2];   // [1, width] of q and of k
  Matrix cos;        // [rows, frequencies], with no columns for no rotation
  Matrix sin;
  Matrix output;  // [rows, width of q]
} Attention;

// Rows on their way into an int8 cache.
typedef struct {
  Cache cache;
  int64_t slot;        // of the first row
  const char *rows;    // float32
  int64_t shape[4];    // the cache's first tensors, heads, rows and head size
  int64_t strides[3];  // bytes
} Store;

// Threads and scratch memory. One thread may use it at a time.
typedef struct Context Context;

EVERLITE_API int everlite_abi(void);

// The names of the instruction sets that this processor has, the fastest first. Null past the last.
EVERLITE_API const char *everlite_instruction_set(int index);

// Whether our products are faster here than XNNPACK's: on x86-64 with AVX2, but with no int8 dot products.
EVERLITE_API int everlite_prefers_own_products(void);

// `step` must outlive the context, and describe each run before it starts. Null on failure.
EVERLITE_API Context *everlite_create(Step *step, int instruction_set, int threads);
EVERLITE_API void everlite_destroy(Context *context);

// Adds the operators to LiteRT's options. The host passes LiteRT's functions, so the library links against none:
// LiteRtAddCustomOpKernelOption, LiteRtGetTensorBufferHostMemory and LiteRtGetTensorBufferTensorType.
EVERLITE_API int everlite_register(Context *context, void *options, void *add_kernel, void *get_memory, void *get_type);

// What the attention operator does.
EVERLITE_API Status everlite_attend(Context *context, const Attention *attention);

// Writes the matrices as they stand after all the log's rows; `out` may be its own. The host has checked the shapes.
EVERLITE_API Status everlite_fold(float *out, int instruction_set, const Recurrence *shape, const Log *log);

// The host has checked the bounds.
EVERLITE_API void everlite_store(const Store *store);

#endif
