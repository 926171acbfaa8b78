// A custom operator, as litert.c offers it to LiteRT.

#ifndef EVERLITE_OPERATOR_H_
#define EVERLITE_OPERATOR_H_

#include "kernels.h"

enum { MOST_INPUTS = 12 };

typedef enum { FLOAT32 = 1, INT32 = 2, UINT8 = 3, INT8 = 9 } Element;  // LiteRT's numbers

// Every tensor of ours has two axes.
typedef struct {
  void *data;
  int64_t rows;
  int64_t columns;
  Element element;
} Tensor;

typedef struct {
  const char *name;
  int width_input;  // the output is float32, with the rows of the first input and the columns of this one
  // The tensors come from a file, so it must check every count, type and size.
  Status (*run)(Context *context, const Tensor *inputs, int input_count, const Matrix *output);
} Operator;

// With no rows and no columns, if it is not float32.
static inline Matrix as_matrix(const Tensor *tensor) {
  if (tensor->element != FLOAT32) return (Matrix){0};
  return (Matrix){tensor->data, tensor->rows, tensor->columns};
}

static inline int has_shape(const Matrix *matrix, int64_t rows, int64_t columns) {
  return matrix->rows == rows && matrix->columns == columns;
}

// An operator gets no options from LiteRT, so its settings are a constant input, int32 [1, words]. Whether it fits.
int read_settings(const Tensor *tensor, void *settings, size_t bytes);

extern const Operator ATTENTION, LINEAR, CONVOLUTION, SCAN, EXPERTS, TILED_LINEAR;

// Runs an operator with no LiteRT. `name` must be one of ours.
EVERLITE_API Status everlite_run(Context *context, const char *name, const Tensor *inputs, int input_count,
                                 const Matrix *output);

#endif
