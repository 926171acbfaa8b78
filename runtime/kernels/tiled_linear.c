// An encoder's x @ weights', with the operations on both sides of it. tiled.h has them; this file states the maths.
//
// A task takes its rows through all of that, so a thread mostly reads what it wrote in the operator before.

#include "tiled.h"

enum { X, SETTINGS, WEIGHTS, SCALES, GAINS, BIAS, RESIDUAL, RESIDUAL_GAINS, INPUTS };  // the last two may be left out
enum { MOST_TASK_ROWS = 256 };

static Moments moments_of(const float *row, int64_t size, float epsilon) {
  if (epsilon < 0) return (Moments){0, 1};
  float mean = 0;
  for (int64_t at = 0; at < size; at++) mean += row[at] / size;
  float variance = 0;
  for (int64_t at = 0; at < size; at++) variance += (row[at] - mean) * (row[at] - mean) / size;
  return (Moments){mean, 1 / sqrtf(variance + epsilon)};
}

// Into `task->rounded`. Returns the step.
static float round_plainly(const TiledTask *task, const float *x) {
  const float *gate = task->settings.gate;
  int64_t size = task->weights.channels;
  float *row = task->row;
  for (int64_t at = 0; at < size; at++) {
    row[at] = x[at];
    if (gate[0] || gate[1]) row[at] /= 1 + exp2f(-LOG2_E * x[at] * (gate[0] + gate[1] * x[at] * x[at]));
  }
  Moments moments = moments_of(row, size, task->settings.epsilon);
  for (int64_t at = 0; at < size; at++) row[at] = (row[at] - moments.mean) * moments.factor * task->gains[at];
  for (int64_t half = 1; half < task->settings.block; half *= 2) {
    for (int64_t at = 0; at < size; at++) {
      if (at & half) continue;
      float first = row[at];
      row[at] = first + row[at + half];
      row[at + half] = first - row[at + half];
    }
  }
  float peak = 1e-30f;
  for (int64_t at = 0; at < size; at++) {
    if (__builtin_fabsf(row[at]) > peak) peak = __builtin_fabsf(row[at]);
  }
  for (int64_t at = 0; at < size; at++) {
    task->rounded[at] = (int8_t)(row[at] / peak * 127 + (row[at] < 0 ? -0.5f : 0.5f));
  }
  return peak / 127;
}

static void run_plainly(const TiledTask *task) {
  const Weights *weights = &task->weights;
  for (int64_t row = 0; row < task->rows; row++) {
    float step = round_plainly(task, task->x + row * weights->channels);
    float *out = task->out + row * weights->outputs;
    for (int64_t output = task->first_output; output < task->end_output; output++) {
      const int8_t *own = (const int8_t *)weights->bytes + output * weights->channels;
      int32_t sum = 0;
      for (int64_t at = 0; at < weights->channels; at++) sum += task->rounded[at] * own[at];
      out[output] = sum * step * weights->scales[output] + task->bias[output];
    }
    if (!task->residual) continue;
    const float *residual = task->residual + row * weights->outputs;
    Moments moments = moments_of(residual, weights->outputs, task->settings.residual_epsilon);
    for (int64_t output = task->first_output; output < task->end_output; output++) {
      out[output] += (residual[output] - moments.mean) * moments.factor * task->residual_gains[output];
    }
  }
}

typedef struct {
  TiledTask whole;
  void (*run)(const TiledTask *task);
  int64_t task_rows;
  int64_t splits;  // of the outputs, where the rows are too few for the threads
  char *workspaces;
  int64_t workspace_bytes;
} Job;

static int64_t lay_out_workspace(TiledTask *task, char *base, int64_t rows) {
  int64_t used = 0;
  int64_t channels = task->weights.channels;
  task->row = carve(base, &used, channels * sizeof(float));
  task->rounded = carve(base, &used, rows * channels);
  task->panel = carve(base, &used, TILE_OUTPUTS * channels);
  task->steps = carve(base, &used, rows * sizeof(float));
  task->moments = carve(base, &used, rows * sizeof(Moments));
  return used;
}

static void run_task(const void *argument, int64_t index, int worker) {
  const Job *job = argument;
  TiledTask task = job->whole;
  int64_t first_row = index / job->splits * job->task_rows;
  int64_t split = index % job->splits;
  int64_t panels = task.weights.outputs / TILE_OUTPUTS;
  task.rows = least(job->task_rows, task.rows - first_row);
  task.x += first_row * task.weights.channels;
  task.out += first_row * task.weights.outputs;
  if (task.residual) task.residual += first_row * task.weights.outputs;
  task.first_output = panels * split / job->splits * TILE_OUTPUTS;
  task.end_output = panels * (split + 1) / job->splits * TILE_OUTPUTS;
  lay_out_workspace(&task, job->workspaces + worker * job->workspace_bytes, job->task_rows);
  job->run(&task);
}

// Null unless it has that shape.
static const float *floats_of(const Tensor *tensor, int64_t rows, int64_t columns) {
  Matrix matrix = as_matrix(tensor);
  return has_shape(&matrix, rows, columns) ? matrix.data : NULL;
}

// The graph comes from a file, so nothing in it is trusted. Whether it fits.
static int read_inputs(TiledTask *task, const Tensor *inputs, int count, const Matrix *output) {
  if (count != RESIDUAL && count != INPUTS) return 0;
  if (!read_settings(&inputs[SETTINGS], &task->settings, sizeof task->settings)) return 0;
  if (!read_weights(&task->weights, &inputs[WEIGHTS], &inputs[SCALES], 8)) return 0;
  int64_t channels = task->weights.channels;
  int64_t width = task->weights.outputs;
  int64_t block = task->settings.block;
  if (channels % TILE_CHANNELS || width < 1 || width % TILE_OUTPUTS) return 0;
  if (!is_block_of(block, channels) || (block > 1 && block < LEAST_TILED_BLOCK)) return 0;
  task->rows = output->rows;
  task->out = output->data;
  task->x = floats_of(&inputs[X], task->rows, channels);
  task->gains = floats_of(&inputs[GAINS], 1, channels);
  task->bias = floats_of(&inputs[BIAS], 1, width);
  if (count == INPUTS) {
    task->residual = floats_of(&inputs[RESIDUAL], task->rows, width);
    task->residual_gains = floats_of(&inputs[RESIDUAL_GAINS], 1, width);
    if (!task->residual || !task->residual_gains) return 0;
  }
  return task->x && task->gains && task->bias && task->rows > 0 && output->columns == width;
}

static Status run_operator(Context *context, const Tensor *inputs, int input_count, const Matrix *output) {
  Job job = {.run = uses_amx(context->instructions) ? run_on_amx : run_plainly};
  if (!read_inputs(&job.whole, inputs, input_count, output)) return BAD_SHAPE;
  int64_t wanted = round_up(divide_up(output->rows, MOST_TASK_ROWS), context->threads);
  job.task_rows = round_up(divide_up(output->rows, wanted), TILE_ROWS);
  int64_t groups = divide_up(output->rows, job.task_rows);
  job.splits = least(greatest(context->threads / groups, 1), output->columns / TILE_OUTPUTS);
  job.workspace_bytes = lay_out_workspace(&job.whole, NULL, job.task_rows);
  job.workspaces = reserve(&context->scratch, context->threads * job.workspace_bytes);
  if (!job.workspaces) return OUT_OF_MEMORY;
  pool_allow_spinning(context->pool);
  pool_run(context->pool, run_task, &job, groups * job.splits, context->threads);
  return SUCCESS;
}

int everlite_has_tiles(int instruction_set) { return uses_amx(available_set(instruction_set)); }

const Operator TILED_LINEAR = {"everlite.tiled_linear", SCALES, run_operator};
