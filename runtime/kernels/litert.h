// The structures of LiteRT's litert_custom_op_kernel.h and litert_layout.h.

#ifndef EVERLITE_LITERT_H_
#define EVERLITE_LITERT_H_

#include "context.h"

enum { RANK_BITS = 0x7f };

typedef struct {
  uint32_t rank;  // the bit after RANK_BITS says whether there are strides
  int32_t dimensions[8];
  uint32_t strides[8];
} Layout;

struct TensorType {
  int32_t element;
  Layout layout;
};

typedef struct {
  int (*init)(void *binding, const void *options, size_t bytes);
  int (*get_output_layouts)(void *binding, size_t inputs, const Layout *input_layouts, size_t outputs, Layout *layouts);
  int (*run)(void *binding, size_t input_count, void *const *inputs, size_t output_count, void **outputs);
  int (*destroy)(void *binding);
} Kernel;

// litert-torch's `gated_delta_update`, whose binding is the context.
int delta_update_layouts(void *context, size_t inputs, const Layout *input_layouts, size_t outputs, Layout *layouts);
int delta_update_run(void *context, size_t input_count, void *const *inputs, size_t output_count, void **outputs);

#endif
