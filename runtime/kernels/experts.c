// A mixture of experts: it routes each row, and reads only the experts that some row has chosen, each of them once.

#include "system.h"
#include "weights.h"

enum { GATE, UP, DOWN };
enum { X, LOGITS, SETTINGS, BIAS, FIRST_MATRIX, INPUTS = FIRST_MATRIX + 6 };  // each matrix's bytes, then its scales
enum { THREAD_BYTES = 512 << 10 };  // of weights times rows, for which it pays to wake a thread

typedef struct {
  int32_t bits[3];
  int32_t top_k;
  int32_t is_sigmoid;  // or a softmax
  int32_t has_bias;    // it is added to the scores, for the choice alone
  int32_t normalises;
  int32_t block;
  float epsilon;  // added to the sum that normalises
  float gate[2];
} ExpertsSettings;

// One row's use of one expert.
typedef struct {
  int64_t expert;
  int64_t place;  // among all the choices, in the order of their experts
  float weight;
} Choice;

// The choices of one expert.
typedef struct {
  int64_t expert;
  int64_t first;  // place
  int64_t count;
} Group;

// The inputs of a product, one for each place.
typedef struct {
  char *encoded;
  int64_t stride;
  float *steps;
} Activations;

typedef struct {
  const InstructionSet *instructions;
  ExpertsSettings settings;
  Matrix x;
  Matrix logits;
  Matrix bias;
  Matrix output;
  Weights matrices[3];  // all the experts, one above the other
  int64_t size;         // of an expert's hidden layer
  Choice *choices;      // [rows, top_k]
  Group *groups;
  int64_t group_count;
  int64_t *places;  // for each expert: its next one
  float *scores;    // [2, experts]
  Activations inputs;
  Activations units;
  float *hidden;   // [places, gate then up]
  float *results;  // [places, width]
  float *workspaces;
} Job;

static void score(const Job *job, const float *logits, float *scores) {
  int64_t count = job->logits.columns;
  if (job->settings.is_sigmoid) {
    for (int64_t at = 0; at < count; at++) scores[at] = 1 / (1 + exp2f(-LOG2_E * logits[at]));
    return;
  }
  float peak = logits[0];
  for (int64_t at = 0; at < count; at++) peak = logits[at] > peak ? logits[at] : peak;
  float sum = 0;
  for (int64_t at = 0; at < count; at++) sum += scores[at] = exp2f(LOG2_E * (logits[at] - peak));
  for (int64_t at = 0; at < count; at++) scores[at] /= sum;
}

// Of equal merits, the first expert's wins.
static void route(const Job *job, int64_t row) {
  const ExpertsSettings *settings = &job->settings;
  int64_t count = job->logits.columns;
  const float *logits = job->logits.data + row * count;
  float *scores = job->scores;
  float *merits = scores + count;
  score(job, logits, scores);
  for (int64_t at = 0; at < count; at++) merits[at] = settings->has_bias ? scores[at] + job->bias.data[at] : logits[at];
  Choice *choices = job->choices + row * settings->top_k;
  float sum = settings->epsilon;
  for (int rank = 0; rank < settings->top_k; rank++) {
    int64_t best = 0;
    for (int64_t at = 1; at < count; at++) best = merits[at] > merits[best] ? at : best;
    merits[best] = -__builtin_inff();
    choices[rank] = (Choice){best, 0, scores[best]};
    sum += scores[best];
  }
  for (int rank = 0; settings->normalises && rank < settings->top_k; rank++) choices[rank].weight /= sum;
}

static void group_choices(Job *job) {
  int64_t choices = job->x.rows * job->settings.top_k;
  memset(job->places, 0, job->logits.columns * sizeof(int64_t));
  for (int64_t at = 0; at < choices; at++) job->places[job->choices[at].expert]++;
  int64_t first = 0;
  for (int64_t expert = 0; expert < job->logits.columns; expert++) {
    int64_t count = job->places[expert];
    if (count) job->groups[job->group_count++] = (Group){expert, first, count};
    job->places[expert] = first;
    first += count;
  }
  for (int64_t at = 0; at < choices; at++) job->choices[at].place = job->places[job->choices[at].expert]++;
}

static void encode_input(const void *argument, int64_t row, int worker) {
  (void)worker;
  const Job *job = argument;
  const Activations *inputs = &job->inputs;
  const Choice *choices = job->choices + row * job->settings.top_k;
  int width = (int)job->x.columns;
  char *first = inputs->encoded + choices->place * inputs->stride;
  float step = job->instructions->encode_row(first, job->x.data + row * width, width, job->matrices[GATE].bits, 0);
  for (int rank = 0; rank < job->settings.top_k; rank++) {
    if (rank) memcpy(inputs->encoded + choices[rank].place * inputs->stride, first, inputs->stride);
    inputs->steps[choices[rank].place] = step;
  }
}

static int64_t outputs_of(const Job *job, int matrix) { return matrix == DOWN ? job->x.columns : job->size; }

static int64_t panels_of(const Job *job, int matrix) {
  return divide_up(outputs_of(job, matrix), panel_outputs(&job->matrices[matrix]));
}

// `index` counts the panels of one matrix of each group's expert. out: [places, out_stride].
static void multiply(const Job *job, int matrix, int64_t index, const Activations *left, float *out, int64_t stride) {
  const Weights *weights = &job->matrices[matrix];
  const Group *group = &job->groups[index / panels_of(job, matrix)];
  int64_t first = index % panels_of(job, matrix) * panel_outputs(weights);
  Panel panel = {
      .activations = left->encoded + group->first * left->stride,
      .activations_stride = left->stride,
      .rows = (int)group->count,
      .outputs = (int)least(panel_outputs(weights), outputs_of(job, matrix) - first),
      .out = out + group->first * stride + first,
      .out_stride = stride,
  };
  first += group->expert * outputs_of(job, matrix);
  multiply_and_scale(job->instructions, &panel, left->steps + group->first, weights, first);
}

static void run_gate_or_up(const void *argument, int64_t index, int worker) {
  (void)worker;
  const Job *job = argument;
  int64_t each = job->group_count * panels_of(job, GATE);
  multiply(job, index / each, index % each, &job->inputs, job->hidden + index / each * job->size, 2 * job->size);
}

static void encode_units(const void *argument, int64_t place, int worker) {
  const Job *job = argument;
  const ExpertsSettings *settings = &job->settings;
  const float *gate = job->hidden + place * 2 * job->size;
  int size = (int)job->size;
  RowTransform transform = {size, gate + size, {settings->gate[0], settings->gate[1]}, -1, NULL, settings->block};
  float *units = job->workspaces + worker * round_up(size, ALIGNMENT);
  job->instructions->transform_row(units, gate, &transform);
  char *encoded = job->units.encoded + place * job->units.stride;
  job->units.steps[place] = job->instructions->encode_row(encoded, units, size, job->matrices[DOWN].bits, 0);
}

static void run_down(const void *argument, int64_t index, int worker) {
  (void)worker;
  const Job *job = argument;
  multiply(job, DOWN, index, &job->units, job->results, job->x.columns);
}

static void add_results(const void *argument, int64_t row, int worker) {
  (void)worker;
  const Job *job = argument;
  int64_t width = job->x.columns;
  float *out = job->output.data + row * width;
  fill(out, 0, width, 0);
  for (int rank = 0; rank < job->settings.top_k; rank++) {
    const Choice *choice = &job->choices[row * job->settings.top_k + rank];
    const float *result = job->results + choice->place * width;
    job->instructions->add_weighted(&(Weighted){out, &choice->weight, 1, result, 1, 1, width});
  }
}

// The graph comes from a file, so nothing in it is trusted. Whether it fits.
static int read_inputs(Job *job, const Tensor *inputs, int count) {
  ExpertsSettings *settings = &job->settings;
  if (count != INPUTS || !read_settings(&inputs[SETTINGS], settings, sizeof *settings)) return 0;
  job->x = as_matrix(&inputs[X]);
  job->logits = as_matrix(&inputs[LOGITS]);
  job->bias = as_matrix(&inputs[BIAS]);
  for (int matrix = GATE; matrix <= DOWN; matrix++) {
    const Tensor *bytes = &inputs[FIRST_MATRIX + 2 * matrix];
    if (!read_weights(&job->matrices[matrix], bytes, bytes + 1, settings->bits[matrix])) return 0;
  }
  int64_t experts = job->logits.columns;
  job->size = job->matrices[DOWN].channels;
  if (settings->top_k < 1 || settings->top_k > experts || settings->bits[GATE] != settings->bits[UP]) return 0;
  if (job->matrices[GATE].channels != job->x.columns || job->matrices[UP].channels != job->x.columns) return 0;
  for (int matrix = GATE; matrix <= DOWN; matrix++) {
    if (job->matrices[matrix].outputs != experts * outputs_of(job, matrix)) return 0;
  }
  if (!is_block_of(settings->block, job->size) || !has_shape(&job->bias, 1, experts)) return 0;
  return job->logits.rows == job->x.rows && has_shape(&job->output, job->x.rows, job->x.columns);
}

static void lay_out_activations(Activations *rows, char *base, int64_t *used, int64_t places, const Weights *weights) {
  rows->stride = activations_stride(weights);
  rows->encoded = carve(base, used, places * rows->stride);
  rows->steps = carve(base, used, places * sizeof(float));
}

static int64_t lay_out_job(Job *job, char *base, int threads) {
  int64_t used = 0;
  int64_t experts = job->logits.columns;
  int64_t places = job->x.rows * job->settings.top_k;
  job->choices = carve(base, &used, places * sizeof(Choice));
  job->groups = carve(base, &used, experts * sizeof(Group));
  job->places = carve(base, &used, experts * sizeof(int64_t));
  job->scores = carve(base, &used, 2 * experts * sizeof(float));
  lay_out_activations(&job->inputs, base, &used, places, &job->matrices[GATE]);
  lay_out_activations(&job->units, base, &used, places, &job->matrices[DOWN]);
  job->hidden = carve(base, &used, places * 2 * job->size * sizeof(float));
  job->results = carve(base, &used, places * job->x.columns * sizeof(float));
  job->workspaces = carve(base, &used, threads * round_up(job->size, ALIGNMENT) * sizeof(float));
  return used;
}

static Status run_operator(Context *context, const Tensor *inputs, int input_count, const Matrix *output) {
  Job job = {.instructions = context->instructions, .output = *output};
  if (!read_inputs(&job, inputs, input_count)) return BAD_SHAPE;
  char *memory = reserve(&context->scratch, lay_out_job(&job, NULL, context->threads));
  if (!memory) return OUT_OF_MEMORY;
  lay_out_job(&job, memory, context->threads);

  int64_t rows = job.x.rows;
  for (int64_t row = 0; row < rows; row++) route(&job, row);
  group_choices(&job);
  Pool *pool = context->pool;
  int64_t places = rows * job.settings.top_k;
  int64_t threads = pool_threads_for(pool, places * job.size * job.matrices[GATE].row_bytes, THREAD_BYTES);
  pool_run(pool, encode_input, &job, rows, threads);
  pool_run(pool, run_gate_or_up, &job, 2 * job.group_count * panels_of(&job, GATE), threads);
  pool_run(pool, encode_units, &job, places, threads);
  pool_run(pool, run_down, &job, job.group_count * panels_of(&job, DOWN), threads);
  pool_run(pool, add_results, &job, rows, threads);
  return SUCCESS;
}

const Operator EXPERTS = {"everlite.experts", X, run_operator};
