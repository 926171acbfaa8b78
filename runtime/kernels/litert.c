// The kernels as LiteRT custom operators.

#include "litert.h"

#include "system.h"

static const Operator *const OPERATORS[MOST_OPERATORS] = {&ATTENTION, &LINEAR,  &CONVOLUTION,
                                                          &SCAN,      &EXPERTS, &TILED_LINEAR};

static int init(void *binding, const void *options, size_t bytes) { return 0; }

static int destroy(void *binding) { return 0; }

static int get_layouts(void *argument, size_t inputs, const Layout *input_layouts, size_t outputs, Layout *layouts) {
  const Binding *binding = argument;
  size_t width_input = binding->definition->width_input;
  if (inputs <= width_input || outputs != 1) return 1;
  layouts[0] = (Layout){2, {input_layouts[0].dimensions[0], input_layouts[width_input].dimensions[1]}, {0}};
  return 0;
}

static int read_tensor(Context *context, void *handle, Tensor *tensor) {
  TensorType type;
  void *data;
  if (context->get_type(handle, &type) || context->get_memory(handle, &data) || !data) return 0;
  if ((type.layout.rank & RANK_BITS) != 2) return 0;
  *tensor = (Tensor){data, type.layout.dimensions[0], type.layout.dimensions[1], type.element};
  return 1;
}

int read_settings(const Tensor *tensor, void *settings, size_t bytes) {
  if (tensor->element != INT32 || tensor->rows != 1 || tensor->columns * sizeof(int32_t) != bytes) return 0;
  memcpy(settings, tensor->data, bytes);
  return 1;
}

static Status try_to_run(const Binding *binding, size_t input_count, void *const *handles, void *output_handle) {
  Tensor inputs[MOST_INPUTS] = {0};
  for (size_t index = 0; index < input_count; index++) {
    if (!read_tensor(binding->context, handles[index], &inputs[index])) return BAD_SHAPE;
  }
  Tensor tensor;
  if (!read_tensor(binding->context, output_handle, &tensor)) return BAD_SHAPE;
  Matrix output = as_matrix(&tensor);
  return binding->definition->run(binding->context, inputs, (int)input_count, &output);
}

static int run(void *argument, size_t input_count, void *const *inputs, size_t output_count, void **outputs) {
  const Binding *binding = argument;
  Status status = BAD_SHAPE;
  if (input_count <= MOST_INPUTS && output_count == 1) status = try_to_run(binding, input_count, inputs, outputs[0]);
  if (status) binding->context->step->status = status;
  return status;
}

static int is_named(const Operator *definition, const char *name) {
  int at = 0;
  while (name[at] && name[at] == definition->name[at]) at++;
  return name[at] == definition->name[at];
}

Status everlite_run(Context *context, const char *name, const Tensor *inputs, int input_count, const Matrix *output) {
  int index = 0;
  while (!is_named(OPERATORS[index], name)) index++;
  return OPERATORS[index]->run(context, inputs, input_count, output);
}

int everlite_register(Context *context, void *options, void *add_kernel, void *get_memory, void *get_type) {
  static const Kernel KERNEL = {init, get_layouts, run, destroy};
  static const Kernel DELTA_UPDATE = {init, delta_update_layouts, delta_update_run, destroy};
  int (*add)(void *options, const char *name, int version, const Kernel *kernel, void *binding) = add_kernel;
  context->get_memory = get_memory;
  context->get_type = get_type;
  for (int index = 0; index < MOST_OPERATORS && OPERATORS[index]; index++) {
    context->bindings[index] = (Binding){context, OPERATORS[index]};
    int status = add(options, OPERATORS[index]->name, 1, &KERNEL, &context->bindings[index]);
    if (status) return status;
  }
  return add(options, "gated_delta_update", 1, &DELTA_UPDATE, context);
}
