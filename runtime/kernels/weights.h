// A matrix of weights as an operator gets it, and how it is cut into tasks.

#ifndef EVERLITE_WEIGHTS_H_
#define EVERLITE_WEIGHTS_H_

#include "context.h"

enum {
  PANEL_BYTES = 24 << 10,  // of weights, which stay in the cache while all the rows pass
  LEAST_PANEL = 16,        // outputs, so that no two threads write to one cache line
};

typedef struct {
  const char *bytes;    // [outputs, row_bytes]
  const float *scales;  // [outputs]
  int bits;
  int64_t outputs;
  int64_t channels;
  int64_t row_bytes;
} Weights;

// From uint8 [outputs, bytes] and float32 [1, outputs]. Whether they fit.
static inline int read_weights(Weights *weights, const Tensor *bytes, const Tensor *scales, int bits) {
  Matrix row = as_matrix(scales);
  if (bytes->element != UINT8 || !has_shape(&row, 1, bytes->rows)) return 0;
  if ((bits != 4 && bits != 8 && bits != 32) || bytes->columns * 8 % bits) return 0;
  *weights = (Weights){bytes->data, row.data, bits, bytes->rows, bytes->columns * 8 / bits, bytes->columns};
  return weights->channels > 0 && weights->channels <= MOST_CHANNELS;
}

// Whether a Hadamard transform of that size can go over the channels.
static inline int is_block_of(int64_t block, int64_t channels) {
  return block > 0 && !(block & (block - 1)) && channels % block == 0;
}

static inline int64_t panel_outputs(const Weights *weights) {
  return round_up(divide_up(PANEL_BYTES, weights->row_bytes), LEAST_PANEL);
}

// An odd number of cache lines, so that the rows of a group fall into different sets.
static inline int64_t activations_stride(const Weights *weights) {
  return round_up(encoded_bytes(weights->channels, weights->bits), ALIGNMENT) | ALIGNMENT;
}

// By the rows of the weights from `first` on. It fills in their part of the panel. steps: [panel's rows].
static inline void multiply_and_scale(const InstructionSet *instructions, Panel *panel, const float *steps,
                                      const Weights *weights, int64_t first) {
  panel->bits = weights->bits;
  panel->channels = (int)weights->channels;
  panel->weights = weights->bytes + first * weights->row_bytes;
  instructions->multiply_panel(panel);
  const float *restrict scales = weights->scales + first;
  for (int64_t row = 0; row < panel->rows; row++) {
    float *restrict out = panel->out + row * panel->out_stride;
    float step = steps[row];
    for (int at = 0; at < panel->outputs; at++) out[at] *= step * scales[at];
  }
}

#endif
