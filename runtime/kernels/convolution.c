// One layer's causal depthwise convolution, for all the sequences of a step. A row's past is its ancestors in the
// step, and before those the inputs in its sequence's log.

#include "recurrent.h"
#include "system.h"

enum { X, SETTINGS, KERNEL, BIAS, INPUTS };  // the kernel is [taps, width], with the oldest tap first
enum { THREAD_COST = 400000 };               // products, for which it pays to wake a thread

typedef struct {
  int32_t layer;
  int32_t column;  // where x starts in its input
} ConvolutionSettings;

typedef struct {
  const Step *step;
  ConvolutionSettings settings;
  Matrix x;
  Matrix kernel;
  Matrix bias;
  Matrix output;
} Job;

// Rows are counted from the part's first, and negative ones lie in the log.
static const float *input_row(const Job *job, const LogPart *part, int64_t row) {
  if (row >= 0) return job->x.data + (part->first_row + row) * job->x.columns + job->settings.column;
  const Recurrence *recurrence = job->step->recurrence;
  int64_t lead = recurrence->taps - 1;
  int64_t slot = job->settings.layer * (lead + part->log.capacity) + lead + part->log.length + row;
  return part->log.inputs + slot * recurrence->width;
}

static void convolve_row(const Job *job, const LogPart *part, int64_t row) {
  const Recurrence *recurrence = job->step->recurrence;
  int64_t width = recurrence->width;
  int64_t step_row = part->first_row + row;
  float *new_input = recurrence->new_inputs + (step_row * recurrence->convolution_layers + job->settings.layer) * width;
  memcpy(new_input, input_row(job, part, row), width * sizeof(float));
  float *restrict out = job->output.data + step_row * width;
  memcpy(out, job->bias.data, width * sizeof(float));
  for (int64_t tap = recurrence->taps - 1; tap >= 0; tap--) {
    const float *restrict x = input_row(job, part, row);
    const float *restrict weights = job->kernel.data + tap * width;
    for (int64_t at = 0; at < width; at++) out[at] += weights[at] * x[at];
    row = row >= 0 ? part->parents[row] : row - 1;
  }
}

static void run_row(const void *argument, int64_t step_row, int worker) {
  (void)worker;
  const Job *job = argument;
  for (int64_t index = 0; index < job->step->sequence_count; index++) {
    const LogPart *part = &job->step->recurrence->parts[index];
    int64_t row = step_row - part->first_row;
    if (row >= 0 && row < part->rows) convolve_row(job, part, row);
  }
}

// The graph comes from a file, so nothing in it is trusted.
static int graph_fits(const Job *job) {
  const Recurrence *recurrence = job->step->recurrence;
  int64_t width = recurrence->width;
  int64_t layer = job->settings.layer;
  if (!recurrence->new_inputs || layer < 0 || layer >= recurrence->convolution_layers) return 0;
  if (!holds_columns(&job->x, job->step, job->settings.column, width)) return 0;
  if (!has_shape(&job->kernel, recurrence->taps, width) || !has_shape(&job->bias, 1, width)) return 0;
  return has_shape(&job->output, job->step->rows, width);
}

static Status run_operator(Context *context, const Tensor *inputs, int input_count, const Matrix *output) {
  if (input_count != INPUTS) return BAD_SHAPE;
  const Step *step = context->step;
  Job job = {step, {0}, as_matrix(&inputs[X]), as_matrix(&inputs[KERNEL]), as_matrix(&inputs[BIAS]), *output};
  if (!read_settings(&inputs[SETTINGS], &job.settings, sizeof job.settings)) return BAD_SHAPE;
  if (!graph_fits(&job) || !log_parts_fit(step)) return BAD_SHAPE;
  clear_rows_of_no_part(step, output);
  int64_t cost = step->rows * job.kernel.rows * job.kernel.columns;
  pool_run(context->pool, run_row, &job, step->rows, pool_threads_for(context->pool, cost, THREAD_COST));
  return SUCCESS;
}

const Operator CONVOLUTION = {"everlite.convolution", BIAS, run_operator};
