// x @ weights', with the operations on both sides of it: a gate, a norm and a change of basis; a bias and a residual.
//
// A graph that has this operator leaves XNNPACK one thread, so from then on our helpers spin between jobs.

#include "system.h"
#include "weights.h"

enum { X, SETTINGS, WEIGHTS, SCALES, FIRST_OPTIONAL };  // then gains, a bias and a residual, each if there is one
enum {
  THREAD_BYTES = 32 << 10,  // of weights times rows, for which it pays to call a thread
  THREAD_CHANNELS = 4000,   // the same, of rows to prepare
};

typedef struct {
  int32_t bits;
  int32_t column;     // where x starts in its input
  int32_t up_column;  // negative for no gate
  int32_t block;
  int32_t has_gains;
  int32_t has_bias;
  int32_t has_residual;
  float gate[2];
  float epsilon;
} LinearSettings;

typedef struct {
  const InstructionSet *instructions;
  LinearSettings settings;
  Matrix x;
  Matrix gains;
  Matrix bias;
  Matrix residual;
  Matrix output;
  Weights weights;
  int transposes;
  int64_t stride;  // bytes of an encoded row, and half those of a worker's row
  char *encoded;
  char *workspaces;
  float *steps;
} Job;

static void prepare_row(const void *argument, int64_t row, int worker) {
  const Job *job = argument;
  const LinearSettings *settings = &job->settings;
  const float *x = job->x.data + row * job->x.columns;
  RowTransform transform = {
      .size = (int)job->weights.channels,
      .up = settings->up_column < 0 ? NULL : x + settings->up_column,
      .gate = {settings->gate[0], settings->gate[1]},
      .epsilon = settings->epsilon,
      .gains = job->gains.data,
      .block = settings->block,
  };
  float *transformed = (float *)(job->workspaces + worker * 2 * job->stride);
  char *encoded = job->encoded + row * job->stride;
  job->instructions->transform_row(transformed, x + settings->column, &transform);
  job->steps[row] = job->instructions->encode_row(encoded, transformed, transform.size, settings->bits, job->transposes);
}

static void add(float *restrict out, const float *restrict terms, int count) {
  for (int at = 0; at < count; at++) out[at] += terms[at];
}

static void run_panel(const void *argument, int64_t index, int worker) {
  (void)worker;
  const Job *job = argument;
  int64_t width = job->output.columns;
  int64_t first = index * panel_outputs(&job->weights);
  Panel panel = {
      .activations = job->encoded,
      .activations_stride = job->stride,
      .rows = (int)job->x.rows,
      .outputs = (int)least(panel_outputs(&job->weights), width - first),
      .out = job->output.data + first,
      .out_stride = width,
      .transposes = job->transposes,
  };
  multiply_and_scale(job->instructions, &panel, job->steps, &job->weights, first);
  for (int64_t row = 0; row < panel.rows; row++) {
    float *out = panel.out + row * width;
    if (job->bias.data) add(out, job->bias.data + first, panel.outputs);
    if (job->residual.data) add(out, job->residual.data + row * width + first, panel.outputs);
  }
}

// The graph comes from a file, so nothing in it is trusted. Whether it fits.
static int read_inputs(Job *job, const Tensor *inputs, int count) {
  LinearSettings *settings = &job->settings;
  if (count < FIRST_OPTIONAL || !read_settings(&inputs[SETTINGS], settings, sizeof *settings)) return 0;
  if (count != FIRST_OPTIONAL + !!settings->has_gains + !!settings->has_bias + !!settings->has_residual) return 0;
  const Tensor *optional = &inputs[FIRST_OPTIONAL];
  job->x = as_matrix(&inputs[X]);
  if (settings->has_gains) job->gains = as_matrix(optional++);
  if (settings->has_bias) job->bias = as_matrix(optional++);
  if (settings->has_residual) job->residual = as_matrix(optional++);

  if (!read_weights(&job->weights, &inputs[WEIGHTS], &inputs[SCALES], settings->bits)) return 0;
  int64_t channels = job->weights.channels;
  int64_t width = job->weights.outputs;
  if (!is_block_of(settings->block, channels)) return 0;
  if (settings->column < 0 || greatest(settings->column, settings->up_column) + channels > job->x.columns) return 0;
  if (settings->has_gains && !has_shape(&job->gains, 1, channels)) return 0;
  if (settings->has_bias && !has_shape(&job->bias, 1, width)) return 0;
  if (settings->has_residual && !has_shape(&job->residual, job->x.rows, width)) return 0;
  return has_shape(&job->output, job->x.rows, width);
}

static int64_t lay_out_job(Job *job, char *base, int threads) {
  int64_t used = 0;
  job->encoded = carve(base, &used, job->x.rows * job->stride);
  job->workspaces = carve(base, &used, threads * 2 * job->stride);
  job->steps = carve(base, &used, job->x.rows * sizeof(float));
  return used;
}

static Status run_operator(Context *context, const Tensor *inputs, int input_count, const Matrix *output) {
  Job job = {.instructions = context->instructions, .output = *output};
  if (!read_inputs(&job, inputs, input_count)) return BAD_SHAPE;
  job.transposes = should_transpose(job.x.rows, job.weights.channels, output->columns, job.weights.bits);
  job.stride = activations_stride(&job.weights);
  char *memory = reserve(&context->scratch, lay_out_job(&job, NULL, context->threads));
  if (!memory) return OUT_OF_MEMORY;
  lay_out_job(&job, memory, context->threads);

  int64_t rows = job.x.rows;
  int64_t panels = divide_up(output->columns, panel_outputs(&job.weights));
  pool_allow_spinning(context->pool);
  pool_run(context->pool, prepare_row, &job, rows, 1 + rows * job.weights.channels / THREAD_CHANNELS);
  pool_run(context->pool, run_panel, &job, panels, 1 + rows * output->columns * job.weights.row_bytes / THREAD_BYTES);
  return SUCCESS;
}

const Operator LINEAR = {"everlite.linear", SCALES, run_operator};
