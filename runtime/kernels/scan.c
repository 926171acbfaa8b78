// One layer's scan, for all the sequences of a step: the gated delta rule, or with no beta Mamba-2.
//
// For each row, S = decay * S + k d', where d = beta * (v - decay * S'k), or just v; the result is S'q. No S is ever
// formed. It is the checkpoint's matrix plus a term k d' for each later row, each times what the decays since have left
// of it. So S'x is one product with the checkpoint, and a weighted sum of those rows' d, as in attention. The state is
// only read, and a row of a draft tree simply leaves out the rows that are not its ancestors.

#include "recurrent.h"
#include "system.h"

enum { Q, K, V, G, SETTINGS, SHAPE, BETA, INPUTS };  // SHAPE is any row as wide as the output; BETA may be left out
enum {
  BLOCK_ROWS = 8,        // they depend on each other one by one, and on all earlier rows through one product
  THREAD_COST = 300000,  // products, for which it pays to wake a thread
};

#define NEGLIGIBLE 1e-20f  // what has decayed further counts as zero, which keeps products from being subnormal

typedef struct {
  int32_t layer;
  int32_t columns[4];  // where q, k, v and g start in their inputs
} ScanSettings;

typedef struct {
  const InstructionSet *instructions;
  const Step *step;
  const Recurrence *shape;
  ScanSettings settings;
  Matrix inputs[4];
  Matrix beta;
  Matrix output;
  int probes;    // vectors that each row multiplies S by: q, and with beta k
  int64_t rows;  // the most of any sequence
  int64_t logged;
  char *workspaces;
  int64_t workspace_bytes;
} Job;

// One head of one sequence.
typedef struct {
  const LogPart *part;
  int64_t head;
  int64_t key_head;
  float *probes;   // [rows, probes, key size]
  float *results;  // [rows, probes, value size]
  float *keys;     // [rows, key size]
  float *deltas;   // [rows, value size]
  float *left;     // [rows, 1 + rows]: what is left at each row of all before the step, and of each row's term
  float *weights;  // [rows, probes, logged], or [BLOCK_ROWS, probes, rows]
  float *log_left;  // [1 + logged]: what is left at the log's end of the checkpoint, and of each logged term
} Task;

static int64_t lay_out_task(Task *task, char *base, const Job *job) {
  int64_t used = 0;
  int64_t row_bytes = job->rows * sizeof(float);
  task->probes = carve(base, &used, row_bytes * job->probes * job->shape->key_size);
  task->results = carve(base, &used, row_bytes * job->probes * job->shape->value_size);
  task->keys = carve(base, &used, row_bytes * job->shape->key_size);
  task->deltas = carve(base, &used, row_bytes * job->shape->value_size);
  task->left = carve(base, &used, row_bytes * (1 + job->rows));
  task->weights = carve(base, &used, row_bytes * job->probes * greatest(job->logged, BLOCK_ROWS));
  task->log_left = carve(base, &used, (1 + job->logged) * sizeof(float));
  return used;
}

static inline float decayed(float left, float decay) { return left * decay < NEGLIGIBLE ? 0 : left * decay; }

static void scale(float *restrict row, int64_t size, float factor) {
  for (int64_t at = 0; at < size; at++) row[at] *= factor;
}

static void scale_each(float *restrict row, const float *restrict factors, int64_t size) {
  for (int64_t at = 0; at < size; at++) row[at] *= factors[at];
}

// left: [1 + count], what the decays leave of the checkpoint and of each row's term.
static void decay_backwards(float *left, const float *decays, int64_t count) {
  left[count] = 1;
  for (int64_t at = count - 1; at >= 0; at--) left[at] = decayed(left[at + 1], decays[at]);
}

// One head's part of a log.
typedef struct {
  const float *matrix;
  const float *keys;
  const float *deltas;
  const float *decays;
} Head;

static Head head_of(const Recurrence *shape, const Log *log, int64_t layer, int64_t head) {
  int64_t index = layer * shape->heads + head;
  int64_t key_index = index / (shape->heads / shape->key_heads);
  return (Head){
      log->matrices + index * shape->key_size * shape->value_size,
      log->keys + key_index * log->capacity * shape->key_size,
      log->deltas + index * log->capacity * shape->value_size,
      log->decays + index * log->capacity,
  };
}

static const float *input(const Job *job, const Task *task, int kind, int64_t row, int64_t column) {
  const Matrix *matrix = &job->inputs[kind];
  return matrix->data + (task->part->first_row + row) * matrix->columns + job->settings.columns[kind] + column;
}

// Among the new rows of a log that has `heads`.
static int64_t new_index(const Job *job, const Task *task, int64_t row, int64_t heads, int64_t head) {
  return ((task->part->first_row + row) * job->shape->scan_layers + job->settings.layer) * heads + head;
}

static void read_row(const Job *job, const Task *task, int64_t row) {
  const Recurrence *shape = job->shape;
  int64_t size = shape->key_size;
  size_t bytes = size * sizeof(float);
  const float *key = input(job, task, K, row, task->key_head * size);
  float *probes = task->probes + row * job->probes * size;
  memcpy(probes, input(job, task, Q, row, task->key_head * size), bytes);
  if (job->beta.data) memcpy(probes + size, key, bytes);
  memcpy(task->keys + row * size, key, bytes);
  if (task->head % (shape->heads / shape->key_heads) == 0) {
    memcpy(shape->new_keys + new_index(job, task, row, shape->key_heads, task->key_head) * size, key, bytes);
  }

  float decay = decayed(1, exp2f(LOG2_E * *input(job, task, G, row, task->head)));
  shape->new_decays[new_index(job, task, row, shape->heads, task->head)] = decay;
  int64_t stride = 1 + task->part->rows;
  int64_t parent = task->part->parents[row];
  float *restrict left = task->left + row * stride;
  if (parent < 0) {
    left[0] = decay;
  } else {
    const float *restrict before = task->left + parent * stride;
    for (int64_t at = 0; at < 2 + parent; at++) left[at] = decayed(before[at], decay);
  }
  fill(left, 2 + parent, stride, 0);
  left[1 + row] = 1;
}

// weights [count, outputs] = probes @ keys'.
static void match(const Job *job, float *weights, const float *probes, int64_t count, const float *keys,
                  int64_t outputs) {
  int size = (int)job->shape->key_size;
  int64_t stride = size * sizeof(float);
  Panel panel = {32, size, (const char *)probes, stride, count, (const char *)keys, outputs, weights, outputs, 0};
  job->instructions->multiply_panel(&panel);
}

// Each probe's product with the state before the step, as far as that is left at its row.
static void probe_the_past(const Job *job, const Task *task) {
  const Log *log = &task->part->log;
  Head head = head_of(job->shape, log, job->settings.layer, task->head);
  int64_t key_size = job->shape->key_size;
  int64_t size = job->shape->value_size;
  int64_t count = task->part->rows * job->probes;
  decay_backwards(task->log_left, head.decays, log->length);
  fill(task->results, 0, count * size, 0);
  if (task->log_left[0]) {
    Weighted checkpoint = {task->results, task->probes, key_size, head.matrix, count, key_size, size};
    job->instructions->add_weighted(&checkpoint);
    scale(task->results, count * size, task->log_left[0]);
  }
  match(job, task->weights, task->probes, count, head.keys, log->length);
  for (int64_t at = 0; at < count; at++) scale_each(task->weights + at * log->length, task->log_left + 1, log->length);
  Weighted logged = {task->results, task->weights, log->length, head.deltas, count, log->length, size};
  job->instructions->add_weighted(&logged);
  for (int64_t row = 0; row < task->part->rows; row++) {
    scale(task->results + row * job->probes * size, job->probes * size, task->left[row * (1 + task->part->rows)]);
  }
}

// Its results lack only the terms of its own block, which starts at `first`. weights: [probes, stride].
static void finish_row(const Job *job, const Task *task, int64_t row, int64_t first, float *weights, int64_t stride) {
  int64_t size = job->shape->value_size;
  int64_t step_row = task->part->first_row + row;
  float *results = task->results + row * job->probes * size;
  Weighted own = {results, weights + first, stride, task->deltas + first * size, job->probes, row - first, size};
  job->instructions->add_weighted(&own);

  float *restrict delta = task->deltas + row * size;
  memcpy(delta, input(job, task, V, row, task->head * size), size * sizeof(float));
  if (job->beta.data) {
    float beta = job->beta.data[step_row * job->beta.columns + task->head];
    for (int64_t at = 0; at < size; at++) delta[at] = beta * (delta[at] - results[size + at]);
  }
  float *new_delta = job->shape->new_deltas + new_index(job, task, row, job->shape->heads, task->head) * size;
  memcpy(new_delta, delta, size * sizeof(float));
  float *restrict out = job->output.data + step_row * job->output.columns + task->head * size;
  for (int64_t at = 0; at < size; at++) out[at] = results[at] + weights[row] * delta[at];
}

static void run_block(const Job *job, const Task *task, int64_t first, int64_t end) {
  int64_t size = job->shape->value_size;
  int64_t count = (end - first) * job->probes;
  match(job, task->weights, task->probes + first * job->probes * job->shape->key_size, count, task->keys, end);
  for (int64_t at = 0; at < count; at++) {
    const float *left = task->left + (first + at / job->probes) * (1 + task->part->rows);
    scale_each(task->weights + at * end, left + 1, end);
  }
  float *results = task->results + first * job->probes * size;
  job->instructions->add_weighted(&(Weighted){results, task->weights, end, task->deltas, count, first, size});
  for (int64_t row = first; row < end; row++) {
    finish_row(job, task, row, first, task->weights + (row - first) * job->probes * end, end);
  }
}

static void run_task(const void *argument, int64_t index, int worker) {
  const Job *job = argument;
  const Recurrence *shape = job->shape;
  Task task = {.part = &shape->parts[index / shape->heads], .head = index % shape->heads};
  task.key_head = task.head / (shape->heads / shape->key_heads);
  lay_out_task(&task, job->workspaces + worker * job->workspace_bytes, job);
  int64_t rows = task.part->rows;
  for (int64_t row = 0; row < rows; row++) read_row(job, &task, row);
  probe_the_past(job, &task);
  for (int64_t first = 0; first < rows; first += BLOCK_ROWS) {
    run_block(job, &task, first, least(first + BLOCK_ROWS, rows));
  }
}

// The graph comes from a file, so nothing in it is trusted.
static int graph_fits(const Job *job) {
  const Recurrence *shape = job->shape;
  if (!shape->new_keys || job->settings.layer < 0 || job->settings.layer >= shape->scan_layers) return 0;
  int64_t key_width = shape->key_heads * shape->key_size;
  int64_t widths[] = {key_width, key_width, shape->heads * shape->value_size, shape->heads};
  for (int kind = Q; kind <= G; kind++) {
    if (!holds_columns(&job->inputs[kind], job->step, job->settings.columns[kind], widths[kind])) return 0;
  }
  if (job->probes > 1 && !has_shape(&job->beta, job->step->rows, shape->heads)) return 0;
  return has_shape(&job->output, job->step->rows, widths[V]);
}

static Status run_operator(Context *context, const Tensor *inputs, int input_count, const Matrix *output) {
  if (input_count != BETA && input_count != INPUTS) return BAD_SHAPE;
  const Step *step = context->step;
  Job job = {.instructions = context->instructions, .step = step, .shape = step->recurrence, .output = *output};
  for (int kind = Q; kind <= G; kind++) job.inputs[kind] = as_matrix(&inputs[kind]);
  job.probes = input_count == INPUTS ? 2 : 1;
  if (job.probes > 1) job.beta = as_matrix(&inputs[BETA]);
  if (!read_settings(&inputs[SETTINGS], &job.settings, sizeof job.settings)) return BAD_SHAPE;
  if (!graph_fits(&job) || !log_parts_fit(step)) return BAD_SHAPE;

  for (int64_t index = 0; index < step->sequence_count; index++) {
    job.rows = greatest(job.rows, job.shape->parts[index].rows);
    job.logged = greatest(job.logged, job.shape->parts[index].log.length);
  }
  Task unplaced;
  job.workspace_bytes = lay_out_task(&unplaced, NULL, &job);
  job.workspaces = reserve(&context->scratch, context->threads * job.workspace_bytes);
  if (!job.workspaces) return OUT_OF_MEMORY;

  clear_rows_of_no_part(step, output);
  int64_t cost = step->rows * job.probes * output->columns * (job.shape->key_size + 2 * job.logged);
  int64_t tasks = step->sequence_count * job.shape->heads;
  pool_run(context->pool, run_task, &job, tasks, pool_threads_for(context->pool, cost, THREAD_COST));
  return SUCCESS;
}

const Operator SCAN = {"everlite.scan", SHAPE, run_operator};

Status everlite_fold(float *out, int instruction_set, const Recurrence *shape, const Log *log) {
  const InstructionSet *instructions = available_set(instruction_set);
  int64_t count = log->length;
  int64_t key_size = shape->key_size;
  int64_t floats = key_size * shape->value_size;
  float *left = malloc((1 + count + key_size * count) * sizeof(float));
  if (!left) return OUT_OF_MEMORY;
  float *weights = left + 1 + count;  // [key size, count]
  for (int64_t index = 0; index < shape->scan_layers * shape->heads; index++, out += floats) {
    Head head = head_of(shape, log, index / shape->heads, index % shape->heads);
    decay_backwards(left, head.decays, count);
    for (int64_t row = 0; row < count; row++) {
      const float *key = head.keys + row * key_size;
      for (int64_t at = 0; at < key_size; at++) weights[at * count + row] = key[at] * left[1 + row];
    }
    for (int64_t at = 0; at < floats; at++) out[at] = head.matrix[at] * left[0];
    instructions->add_weighted(&(Weighted){out, weights, count, head.deltas, key_size, count, shape->value_size});
  }
  free(left);
  return SUCCESS;
}
