// `gated_delta_update`, which litert-torch writes for Qwen3.5. LiteRT-LM has this operator, and LiteRT does not.
//
// For each head and row:  S = exp(g) S;  S += k (beta (v - k S));  output = q S.

#include "litert.h"
#include "system.h"

// Q and K are [1, key heads, rows, key size]; V and OUTPUT [1, heads, rows, value size]; BETA and G [1, heads, rows];
// STATE and NEW_STATE [1, heads, key size, value size].
enum { Q, K, V, BETA, G, STATE, OUTPUT, NEW_STATE, TENSORS };
enum { INPUTS = OUTPUT, OUTPUTS = TENSORS - INPUTS };
enum { WAKING_COST = 1 << 20 };  // values of state, times rows

typedef struct {
  float *data[TENSORS];
  int64_t heads;
  int64_t key_heads;
  int64_t rows;
  int64_t key_size;
  int64_t value_size;
  float *deltas;  // scratch, [heads, value size]
} Job;

static void run_head(const void *argument, int64_t head, int worker) {
  const Job *job = argument;
  int64_t width = job->value_size;
  int64_t size = job->key_size * width;
  int64_t key_head = head / (job->heads / job->key_heads);
  float *restrict state = job->data[NEW_STATE] + head * size;
  float *restrict delta = job->deltas + head * width;
  if (job->data[NEW_STATE] != job->data[STATE]) memcpy(state, job->data[STATE] + head * size, size * sizeof(float));
  for (int64_t row = 0; row < job->rows; row++) {
    int64_t at = head * job->rows + row;
    const float *q = job->data[Q] + (key_head * job->rows + row) * job->key_size;
    const float *k = job->data[K] + (key_head * job->rows + row) * job->key_size;
    const float *v = job->data[V] + at * width;
    float *restrict output = job->data[OUTPUT] + at * width;
    float decay = exp2f(LOG2_E * job->data[G][at]);
    float beta = job->data[BETA][at];

    fill(delta, 0, width, 0);
    for (int64_t i = 0; i < job->key_size; i++) {
      for (int64_t j = 0; j < width; j++) delta[j] += k[i] * state[i * width + j];
    }
    for (int64_t j = 0; j < width; j++) delta[j] = beta * (v[j] - decay * delta[j]);

    fill(output, 0, width, 0);
    for (int64_t i = 0; i < job->key_size; i++) {
      for (int64_t j = 0; j < width; j++) {
        state[i * width + j] = decay * state[i * width + j] + k[i] * delta[j];
        output[j] += q[i] * state[i * width + j];
      }
    }
  }
}

// The tensors come from a file, so every type and size is checked.
static int read_job(Context *context, void *const *inputs, void **outputs, Job *job) {
  TensorType types[TENSORS];
  for (int index = 0; index < TENSORS; index++) {
    void *handle = index < INPUTS ? inputs[index] : outputs[index - INPUTS];
    void *data;
    if (context->get_type(handle, &types[index]) || context->get_memory(handle, &data) || !data) return 0;
    int rank = index == BETA || index == G ? 3 : 4;
    if (types[index].element != FLOAT32 || (types[index].layout.rank & RANK_BITS) != rank) return 0;
    job->data[index] = data;
  }
  job->heads = types[V].layout.dimensions[1];
  job->key_heads = types[K].layout.dimensions[1];
  job->rows = types[V].layout.dimensions[2];
  job->key_size = types[K].layout.dimensions[3];
  job->value_size = types[V].layout.dimensions[3];
  for (int index = 0; index < TENSORS; index++) {
    int is_key = index == Q || index == K;
    int is_state = index == STATE || index == NEW_STATE;
    int64_t shape[] = {
        1,
        is_key ? job->key_heads : job->heads,
        is_state ? job->key_size : job->rows,
        is_key ? job->key_size : job->value_size,
    };
    for (uint32_t axis = 0; axis < (types[index].layout.rank & RANK_BITS); axis++) {
      if (shape[axis] < 1 || types[index].layout.dimensions[axis] != shape[axis]) return 0;
    }
  }
  return job->heads % job->key_heads == 0;
}

static Status try_to_run(Context *context, void *const *inputs, void **outputs) {
  Job job;
  if (!read_job(context, inputs, outputs, &job)) return BAD_SHAPE;
  job.deltas = (float *)reserve(&context->scratch, job.heads * job.value_size * sizeof(float));
  if (!job.deltas) return OUT_OF_MEMORY;
  int64_t cost = job.heads * job.key_size * job.value_size * job.rows;
  pool_run(context->pool, run_head, &job, job.heads, pool_threads_for(context->pool, cost, WAKING_COST));
  return SUCCESS;
}

int delta_update_layouts(void *context, size_t inputs, const Layout *input_layouts, size_t outputs, Layout *layouts) {
  if (inputs != INPUTS || outputs != OUTPUTS) return 1;
  layouts[0] = input_layouts[V];
  layouts[1] = input_layouts[STATE];
  return 0;
}

int delta_update_run(void *argument, size_t input_count, void *const *inputs, size_t output_count, void **outputs) {
  Context *context = argument;
  Status status = BAD_SHAPE;
  if (input_count == INPUTS && output_count == OUTPUTS) status = try_to_run(context, inputs, outputs);
  if (status) context->step->status = status;
  return status;
}
