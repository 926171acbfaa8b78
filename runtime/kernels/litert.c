// The kernels as LiteRT custom operators. The structures are those of litert_custom_op_kernel.h and litert_layout.h.

#include "context.h"
#include "system.h"

enum { FLOAT32 = 1, INT32 = 2, RANK_BITS = 0x7f };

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
  int (*init)(void *context, const void *options, size_t bytes);
  int (*get_output_layouts)(void *context, size_t inputs, const Layout *input_layouts, size_t outputs, Layout *layouts);
  int (*run)(void *context, size_t input_count, void *const *inputs, size_t output_count, void **outputs);
  int (*destroy)(void *context);
} Kernel;

// The inputs of everlite.attention. The last two are left out where nothing is rotated.
enum { QUERIES, KEYS, VALUES, SETTINGS, QUERY_GAINS, KEY_GAINS, COS, SIN, ATTENTION_INPUTS };

static int init(void *context, const void *options, size_t bytes) { return 0; }

static int destroy(void *context) { return 0; }

static int read_matrix(Context *context, void *tensor, int element, Matrix *matrix) {
  TensorType type;
  void *data;
  if (context->get_type(tensor, &type) || context->get_memory(tensor, &data) || !data) return 0;
  if (type.element != element || (type.layout.rank & RANK_BITS) != 2) return 0;
  *matrix = (Matrix){data, type.layout.dimensions[0], type.layout.dimensions[1]};
  return 1;
}

static int attention_layouts(void *context, size_t inputs, const Layout *input_layouts, size_t outputs, Layout *layouts) {
  if (inputs < COS || outputs != 1) return 1;
  layouts[0] = (Layout){2, {input_layouts[QUERIES].dimensions[0], input_layouts[QUERY_GAINS].dimensions[1]}, {0}};
  return 0;
}

static Status attention_status(Context *context, size_t input_count, void *const *inputs, size_t output_count, void **outputs) {
  if ((input_count != COS && input_count != ATTENTION_INPUTS) || output_count != 1) return BAD_SHAPE;
  Matrix matrices[ATTENTION_INPUTS] = {0};
  for (size_t index = 0; index < input_count; index++) {
    if (!read_matrix(context, inputs[index], index == SETTINGS ? INT32 : FLOAT32, &matrices[index])) return BAD_SHAPE;
  }
  Attention attention = {
      .inputs = {matrices[QUERIES], matrices[KEYS], matrices[VALUES]},
      .gains = {matrices[QUERY_GAINS], matrices[KEY_GAINS]},
      .cos = matrices[COS],
      .sin = matrices[SIN],
  };
  if (matrices[SETTINGS].rows != 1 || matrices[SETTINGS].columns * sizeof(int32_t) != sizeof(Settings)) return BAD_SHAPE;
  memcpy(&attention.settings, matrices[SETTINGS].data, sizeof(Settings));
  if (!read_matrix(context, outputs[0], FLOAT32, &attention.output)) return BAD_SHAPE;
  return everlite_attend(context, &attention);
}

static int run_attention(void *argument, size_t input_count, void *const *inputs, size_t output_count, void **outputs) {
  Context *context = argument;
  Status status = attention_status(context, input_count, inputs, output_count, outputs);
  if (status) context->step->status = status;
  return status;
}

int everlite_register(Context *context, void *options, void *add_kernel, void *get_memory, void *get_type) {
  static const Kernel ATTENTION = {init, attention_layouts, run_attention, destroy};
  int (*add)(void *options, const char *name, int version, const Kernel *kernel, void *context) = add_kernel;
  context->get_memory = get_memory;
  context->get_type = get_type;
  return add(options, "everlite.attention", 1, &ATTENTION, context);
}
