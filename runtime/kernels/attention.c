// One layer's attention, for all the sequences of a step.
//
// First the new keys and values are made, and rounded as cached ones are, so that a token looks the same from its own
// step as from later ones. Then each task takes a block of one KV head's queries through the slots, a tile at a time.
// With few queries the slots are split too, and those tasks are merged. The split depends on one sequence's shapes
// alone, so neither the threads nor the other sequences change a result.

#include "context.h"
#include "system.h"

enum { Q, K, V };
enum {
  LEAST_SPAN = 2 * TILE_SLOTS,  // slots, in a task with few queries
  MOST_SPANS = 16,
  READING_COST = 8,         // reading a slot from memory takes about as long as so many queries do with it
  THREAD_COST = 1000000,    // channels times queries, for which it pays to wake a thread
  THREAD_ROW_COST = 20000,  // the same in channels of new rows
};

typedef struct {
  const Sequence *sequence;
  int64_t head;
  int64_t first_query;  // a head's queries are in the order [rows, group]
  int64_t queries;
  int64_t from;  // among the slots of all the runs, one after the other
  int64_t to;
  int64_t span;  // the last also takes the sequence's own rows
  int64_t spans;
  int64_t partial;  // where a task that shares its queries leaves [queries, width + 2]: result, peak and sum
} Task;

// Keys or values of one head.
typedef struct {
  const char *values;
  const float *scales;
} Rows;

typedef struct {
  const InstructionSet *instructions;
  const Attention *attention;
  const Step *step;
  const State *state;
  int64_t group;  // query heads for each KV head
  int64_t width;  // the head size, padded
  int64_t element_bytes;
  char *own_values;  // the new rows, as a cache holds them: [keys and values, heads, step's rows, head size]
  float *own_scales;
  Task *tasks;
  float *partials;
  char *workspaces;
  int64_t workspace_bytes;
} Job;

// What one thread needs for a task.
typedef struct {
  Queries queries;
  char *padded[2];  // a tile's keys and values, if they have to be filled up
  float *padded_scales[2];
  float *masks;  // [rows of the block, TILE_SLOTS]
  void *scratch;
} Workspace;

static int64_t lay_out_workspace(Workspace *space, char *base, int64_t width) {
  int64_t used = 0;
  int64_t block_bytes = BLOCK_QUERIES * sizeof(float);
  space->queries.width = (int)width;
  space->queries.rows = carve(base, &used, block_bytes * width);
  space->queries.encoded = carve(base, &used, block_bytes * width / 2);
  space->queries.steps = carve(base, &used, block_bytes);
  space->queries.peaks = carve(base, &used, block_bytes);
  space->queries.sums = carve(base, &used, block_bytes);
  space->queries.results = carve(base, &used, block_bytes * width);
  for (int kind = 0; kind < 2; kind++) {
    space->padded[kind] = carve(base, &used, TILE_SLOTS * width * sizeof(float));
    space->padded_scales[kind] = carve(base, &used, TILE_SLOTS * sizeof(float));
  }
  space->masks = carve(base, &used, block_bytes * TILE_SLOTS);
  space->scratch = carve(base, &used, tile_scratch_bytes(width));
  return used;
}

static int has_own_rows(const Attention *attention) {
  const int32_t *columns = attention->settings.columns;
  return columns[K] != NO_COLUMN || columns[V] != NO_COLUMN;
}

static const float *input_head(const Job *job, int input, int64_t row, int64_t head) {
  const Matrix *matrix = &job->attention->inputs[input];
  return matrix->data + row * matrix->columns + job->attention->settings.columns[input] + head * job->state->head_size;
}

static void transform(const Job *job, float *out, int input, int64_t row, int64_t head, float factor) {
  const Attention *attention = job->attention;
  int64_t frequencies = attention->cos.columns;
  HeadTransform how = {
      .size = (int)job->state->head_size,
      .epsilon = attention->settings.epsilons[input],
      .gains = attention->gains[input].data + head * job->state->head_size,
      .factor = factor,
      .frequencies = (int)frequencies,
      .cos = frequencies ? attention->cos.data + row * frequencies : NULL,
      .sin = frequencies ? attention->sin.data + row * frequencies : NULL,
  };
  job->instructions->transform_head(out, input_head(job, input, row, head), &how);
}

static void make_new_row(const void *argument, int64_t row, int worker) {
  (void)worker;
  const Job *job = argument;
  const State *state = job->state;
  int64_t size = state->head_size;
  for (int kind = 0; kind < 2; kind++) {
    int64_t tensor = kind * state->layers + job->attention->settings.layer;
    for (int64_t head = 0; head < state->heads; head++) {
      float *out = state->new_rows + ((row * 2 * state->layers + tensor) * state->heads + head) * size;
      if (kind == 0) {
        transform(job, out, K, row, head, 1);
      } else {
        memcpy(out, input_head(job, V, row, head), size * sizeof(float));
      }
      int64_t at = (kind * state->heads + head) * job->step->rows + row;
      char *own = job->own_values + at * size * job->element_bytes;
      if (state->is_int8) {
        job->own_scales[at] = job->instructions->round_head((int8_t *)own, out, (int)size);
      } else {
        memcpy(own, out, size * sizeof(float));
      }
    }
  }
}

static Rows rows_at(const Job *job, const char *values, const void *scales, int64_t slot) {
  Rows rows = {values + slot * job->state->head_size * job->element_bytes, NULL};
  if (job->state->is_int8) rows.scales = (const float *)scales + slot;
  return rows;
}

static Rows cached_rows(const Job *job, const Task *task, int kind, int64_t slot) {
  const Cache *cache = &task->sequence->cache;
  int64_t tensor = kind * job->state->layers + job->attention->settings.layer;
  const char *scales = cache->scales ? cache->scales + tensor * cache->scales_stride : NULL;
  return rows_at(job, cache->values + tensor * cache->values_stride, scales, task->head * cache->slots + slot);
}

static Rows own_rows(const Job *job, const Task *task, int kind, int64_t row) {
  int64_t first = (kind * job->state->heads + task->head) * job->step->rows + task->sequence->first_row;
  return rows_at(job, job->own_values, job->own_scales, first + row);
}

static Rows padded(const Job *job, Workspace *space, int kind, Rows rows, int64_t count) {
  int64_t slots = round_up(count, PADDING);
  int64_t row_bytes = job->state->head_size * job->element_bytes;
  int64_t padded_bytes = job->width * job->element_bytes;
  if (slots == count && padded_bytes == row_bytes) return rows;
  char *values = space->padded[kind];
  if (padded_bytes == row_bytes) {
    memcpy(values, rows.values, count * row_bytes);
    memset(values + count * row_bytes, 0, (slots - count) * row_bytes);
  } else {
    memset(values, 0, slots * padded_bytes);
    for (int64_t at = 0; at < count; at++) memcpy(values + at * padded_bytes, rows.values + at * row_bytes, row_bytes);
  }
  if (!rows.scales) return (Rows){values, NULL};
  float *scales = space->padded_scales[kind];
  memcpy(scales, rows.scales, count * sizeof(float));
  memset(scales + count, 0, (slots - count) * sizeof(float));
  return (Rows){values, scales};
}

// The masks of the block's rows are in the workspace; `mask_stride` is 0 if they all have the first.
static void attend(const Job *job, const Task *task, Workspace *space, Rows keys, Rows values, int64_t count,
                   int64_t mask_stride) {
  const float *masks[BLOCK_QUERIES];
  const float *mask = space->masks;
  int64_t member = task->first_query % job->group;
  for (int64_t index = 0; index < task->queries; index++) {
    masks[index] = mask;
    if (++member < job->group) continue;
    member = 0;
    mask += mask_stride;
  }
  const char *next_keys = keys.values + count * job->state->head_size * job->element_bytes;
  keys = padded(job, space, 0, keys, count);
  values = padded(job, space, 1, values, count);
  Tile tile = {(int)round_up(count, PADDING), keys.values, values.values, keys.scales, values.scales, masks, next_keys};
  job->instructions->attend_tile(&space->queries, &tile, space->scratch);
}

static int64_t first_row_of(const Job *job, const Task *task) { return task->first_query / job->group; }

static int64_t row_count_of(const Job *job, const Task *task) {
  return divide_up(task->first_query + task->queries, job->group) - first_row_of(job, task);
}

static void attend_cached(const Job *job, const Task *task, Workspace *space, Run run) {
  const Sequence *sequence = task->sequence;
  int64_t window = job->state->window;
  int64_t rows = window ? row_count_of(job, task) : 1;
  int any_seen = 0;
  for (int64_t row = 0; row < rows; row++) {
    int64_t position = sequence->position + sequence->depths[first_row_of(job, task) + row];
    int64_t hidden = window ? least(greatest(position + 1 - window - run.position, 0), run.count) : 0;
    float *mask = space->masks + row * TILE_SLOTS;
    fill(mask, 0, hidden, MASK_VALUE);
    fill(mask, hidden, run.count, 0);
    fill(mask, run.count, round_up(run.count, PADDING), MASK_VALUE);
    any_seen |= hidden < run.count;
  }
  if (!any_seen) return;
  Rows keys = cached_rows(job, task, 0, run.slot);
  Rows values = cached_rows(job, task, 1, run.slot);
  attend(job, task, space, keys, values, run.count, window ? TILE_SLOTS : 0);
}

static void attend_own(const Job *job, const Task *task, Workspace *space, int64_t start) {
  const Sequence *sequence = task->sequence;
  int64_t count = least(TILE_SLOTS, sequence->rows - start);
  if (!sequence->own_mask) {
    fill(space->masks, 0, count, 0);
    fill(space->masks, count, round_up(count, PADDING), MASK_VALUE);
    attend(job, task, space, own_rows(job, task, 0, start), own_rows(job, task, 1, start), count, 0);
    return;
  }
  int64_t seen = 0;  // no row of the block sees a later one than this
  for (int64_t row = 0; row < row_count_of(job, task); row++) {
    float *mask = space->masks + row * TILE_SLOTS;
    memcpy(mask, sequence->own_mask + (first_row_of(job, task) + row) * sequence->rows + start, count * sizeof(float));
    fill(mask, count, round_up(count, PADDING), MASK_VALUE);
    int64_t end = count;
    while (end > seen && mask[end - 1] <= MASK_VALUE) end--;
    seen = greatest(seen, end);
  }
  if (!seen) return;
  count = least(count, round_up(seen, PADDING));
  attend(job, task, space, own_rows(job, task, 0, start), own_rows(job, task, 1, start), count, TILE_SLOTS);
}

static int64_t step_row(const Job *job, const Task *task, int64_t index) {
  return task->sequence->first_row + (task->first_query + index) / job->group;
}

static int64_t query_head(const Job *job, const Task *task, int64_t index) {
  return task->head * job->group + (task->first_query + index) % job->group;
}

static void write_output(const Job *job, const Task *task, int64_t index, const float *restrict result, float sum) {
  const Matrix *output = &job->attention->output;
  int64_t size = job->state->head_size;
  float *restrict out =
      output->data + step_row(job, task, index) * output->columns + query_head(job, task, index) * size;
  float factor = 1 / sum;
  for (int64_t at = 0; at < size; at++) out[at] = result[at] * factor;
}

static void start_queries(const Job *job, const Task *task, Queries *queries) {
  queries->count = (int)task->queries;
  for (int64_t index = 0; index < task->queries; index++) {
    float *row = queries->rows + index * job->width;
    transform(job, row, Q, step_row(job, task, index), query_head(job, task, index), LOG2_E);
    fill(row, job->state->head_size, job->width, 0);
  }
  fill(queries->peaks, 0, task->queries, MASK_VALUE);
  fill(queries->sums, 0, task->queries, 0);
  fill(queries->results, 0, task->queries * job->width, 0);
  if (job->state->is_int8) job->instructions->encode_queries(queries);
}

static float *partial_of(const Job *job, const Task *task, int64_t index) {
  return job->partials + task->partial + index * (job->width + 2);
}

static void run_task(const void *argument, int64_t task_index, int worker) {
  const Job *job = argument;
  const Task *task = &job->tasks[task_index];
  const Sequence *sequence = task->sequence;
  Workspace space;
  lay_out_workspace(&space, job->workspaces + worker * job->workspace_bytes, job->width);
  Queries *queries = &space.queries;
  start_queries(job, task, queries);

  int64_t passed = 0;  // slots, in the runs before
  for (const Run *run = sequence->runs; run < sequence->runs + MOST_RUNS; run++) {
    int64_t end = least(task->to - passed, run->count);
    for (int64_t at = greatest(task->from - passed, 0); at < end; at += TILE_SLOTS) {
      attend_cached(job, task, &space, (Run){run->position + at, run->slot + at, least(TILE_SLOTS, end - at)});
    }
    passed += run->count;
  }
  if (task->span == task->spans - 1 && has_own_rows(job->attention)) {
    for (int64_t start = 0; start < sequence->rows; start += TILE_SLOTS) attend_own(job, task, &space, start);
  }

  for (int64_t index = 0; index < task->queries; index++) {
    const float *result = queries->results + index * job->width;
    if (task->spans == 1) {
      write_output(job, task, index, result, queries->sums[index]);
      continue;
    }
    float *partial = partial_of(job, task, index);
    memcpy(partial, result, job->width * sizeof(float));
    partial[job->width] = queries->peaks[index];
    partial[job->width + 1] = queries->sums[index];
  }
}

// `first` is the first span of some queries, and the others follow it.
static void merge(const Job *job, const Task *first) {
  int64_t width = job->width;
  for (int64_t index = 0; index < first->queries; index++) {
    float peak = MASK_VALUE;
    for (const Task *task = first; task < first + first->spans; task++) {
      float own = partial_of(job, task, index)[width];
      if (own > peak) peak = own;
    }
    float *restrict total = partial_of(job, first, index);
    float weight = exp2f(total[width] - peak);
    float sum = total[width + 1] * weight;
    for (int64_t at = 0; at < width; at++) total[at] *= weight;
    for (const Task *task = first + 1; task < first + first->spans; task++) {
      const float *restrict partial = partial_of(job, task, index);
      weight = exp2f(partial[width] - peak);
      sum += partial[width + 1] * weight;
      for (int64_t at = 0; at < width; at++) total[at] += partial[at] * weight;
    }
    write_output(job, first, index, total, sum);
  }
}

typedef struct {
  int64_t tasks;
  int64_t partial_floats;
  int64_t cost;
} Plan;

// With null tasks in the job, it only counts them.
static Plan plan_tasks(const Job *job) {
  Plan plan = {0};
  const State *state = job->state;
  const Sequence *end = state->sequences + job->step->sequence_count;
  for (const Sequence *sequence = state->sequences; sequence < end; sequence++) {
    int64_t slots = 0;
    for (int run = 0; run < MOST_RUNS; run++) slots += sequence->runs[run].count;
    int64_t queries = sequence->rows * job->group;
    int64_t block = round_up(divide_up(queries, divide_up(queries, BLOCK_QUERIES)), 4);
    int64_t span = greatest(slots, 1);
    if (queries <= block) span = greatest(LEAST_SPAN, round_up(divide_up(slots, MOST_SPANS), TILE_SLOTS));
    // The attention sinks join the first span, so that the others start on a tile of the ring.
    int64_t sinks = sequence->runs[0].count;
    int64_t spans = greatest(divide_up(slots - sinks, span), 1);
    plan.cost += state->heads * (slots + sequence->rows) * job->width * (queries + READING_COST);
    for (int64_t head = 0; head < state->heads; head++) {
      for (int64_t first = 0; first < queries; first += block) {
        for (int64_t index = 0; index < spans; index++) {
          int64_t count = least(block, queries - first);
          int64_t from = index ? sinks + index * span : 0;
          int64_t to = sinks + (index + 1) * span;
          Task task = {sequence, head, first, count, from, to, index, spans, plan.partial_floats};
          if (job->tasks) job->tasks[plan.tasks] = task;
          plan.tasks++;
          if (spans > 1) plan.partial_floats += count * (job->width + 2);
        }
      }
    }
  }
  return plan;
}

static int64_t lay_out_job(Job *job, char *base, Plan plan, int threads) {
  int64_t used = 0;
  int64_t own_rows = 2 * job->state->heads * job->step->rows;
  job->workspaces = carve(base, &used, threads * job->workspace_bytes);
  job->own_values = carve(base, &used, own_rows * job->state->head_size * job->element_bytes);
  job->own_scales = carve(base, &used, own_rows * sizeof(float));
  job->tasks = carve(base, &used, plan.tasks * sizeof(Task));
  job->partials = carve(base, &used, plan.partial_floats * sizeof(float));
  return used;
}

// The graph comes from a file, so nothing in it is trusted.
static int graph_fits(const Attention *attention, const Step *step) {
  const Settings *settings = &attention->settings;
  if (settings->state < 0 || settings->state >= step->state_count) return 0;
  const State *state = &step->states[settings->state];
  if (settings->layer < 0 || settings->layer >= state->layers) return 0;
  if (has_own_rows(attention) && !state->new_rows) return 0;
  int64_t kv_width = state->heads * state->head_size;
  int64_t widths[] = {attention->output.columns, kv_width, kv_width};
  if (attention->output.rows != step->rows || widths[Q] < kv_width || widths[Q] % kv_width) return 0;
  for (int input = Q; input <= (has_own_rows(attention) ? V : Q); input++) {
    const Matrix *matrix = &attention->inputs[input];
    if (matrix->rows != step->rows || settings->columns[input] < 0) return 0;
    if (settings->columns[input] + widths[input] > matrix->columns) return 0;
    if (input != V && (attention->gains[input].rows != 1 || attention->gains[input].columns != widths[input])) return 0;
  }
  int64_t frequencies = attention->cos.columns;
  if (attention->sin.columns != frequencies || 2 * frequencies > state->head_size) return 0;
  return !frequencies || (attention->cos.rows == step->rows && attention->sin.rows == step->rows);
}

static int sequences_fit(const State *state, const Step *step) {
  int64_t end = 0;
  for (const Sequence *sequence = state->sequences; sequence < state->sequences + step->sequence_count; sequence++) {
    if (sequence->first_row < end || sequence->rows < 1) return 0;
    end = sequence->first_row + sequence->rows;
    for (const Run *run = sequence->runs; run < sequence->runs + MOST_RUNS; run++) {
      if (run->slot < 0 || run->count < 0 || run->slot + run->count > sequence->cache.slots) return 0;
    }
  }
  return end <= step->rows;
}

static void clear_unused_rows(const Job *job) {
  const Matrix *output = &job->attention->output;
  int64_t end = 0;
  for (int64_t index = 0; index < job->step->sequence_count; index++) {
    const Sequence *sequence = &job->state->sequences[index];
    fill(output->data, end * output->columns, sequence->first_row * output->columns, 0);
    end = sequence->first_row + sequence->rows;
  }
  fill(output->data, end * output->columns, output->rows * output->columns, 0);
}

Status everlite_attend(Context *context, const Attention *attention) {
  const Step *step = context->step;
  if (!graph_fits(attention, step)) return BAD_SHAPE;
  const State *state = &step->states[attention->settings.state];
  if (!sequences_fit(state, step)) return BAD_SHAPE;

  int64_t kv_width = state->heads * state->head_size;
  Job job = {
      .instructions = context->instructions,
      .attention = attention,
      .step = step,
      .state = state,
      .group = attention->output.columns / kv_width,
      .width = round_up(state->head_size, PADDING),
      .element_bytes = state->is_int8 ? 1 : sizeof(float),
  };
  Workspace unplaced;
  job.workspace_bytes = lay_out_workspace(&unplaced, NULL, job.width);
  Plan plan = plan_tasks(&job);
  char *memory = reserve(&context->scratch, lay_out_job(&job, NULL, plan, context->threads));
  if (!memory) return OUT_OF_MEMORY;
  lay_out_job(&job, memory, plan, context->threads);
  plan_tasks(&job);

  clear_unused_rows(&job);
  Pool *pool = context->pool;
  int64_t new_rows = has_own_rows(attention) ? step->rows : 0;
  pool_run(pool, make_new_row, &job, new_rows, pool_threads_for(pool, new_rows * kv_width, THREAD_ROW_COST));
  pool_run(pool, run_task, &job, plan.tasks, pool_threads_for(pool, plan.cost, THREAD_COST));
  for (const Task *task = job.tasks; task < job.tasks + plan.tasks; task += task->spans) {
    if (task->spans > 1) merge(&job, task);
  }
  return SUCCESS;
}

// The last two are left out where nothing is rotated.
enum { SETTINGS = V + 1, QUERY_GAINS, KEY_GAINS, COS, SIN, INPUTS };

static Status run_operator(Context *context, const Tensor *inputs, int input_count, const Matrix *output) {
  if (input_count != COS && input_count != INPUTS) return BAD_SHAPE;
  Attention attention = {
      .inputs = {as_matrix(&inputs[Q]), as_matrix(&inputs[K]), as_matrix(&inputs[V])},
      .gains = {as_matrix(&inputs[QUERY_GAINS]), as_matrix(&inputs[KEY_GAINS])},
      .cos = as_matrix(&inputs[COS]),
      .sin = as_matrix(&inputs[SIN]),
      .output = *output,
  };
  if (!read_settings(&inputs[SETTINGS], &attention.settings, sizeof attention.settings)) return BAD_SHAPE;
  return everlite_attend(context, &attention);
}

const Operator ATTENTION = {"everlite.attention", QUERY_GAINS, run_operator};
