// Products by a matrix as the file holds it, with no packing. Each instruction set does them in its own way.
//
// Against integer weights, a row of activations is rounded to 16 bits and the sums are exact. So a result depends
// neither on the threads nor on the other rows' values. Many rows are summed in another order than few.

#ifndef EVERLITE_PRODUCT_H_
#define EVERLITE_PRODUCT_H_

#include <stdint.h>

enum { MOST_CHANNELS = 1 << 16 };  // of a row of activations

// What is done to a row on its way into a product, in this order.
typedef struct {
  int size;
  const float *up;     // if not null, x becomes x * sigmoid(x * (gate[0] + gate[1] * x^2)) * up: SiLU or GELU
  float gate[2];
  float epsilon;       // of an RMS norm; negative for none
  const float *gains;  // [size], or null
  int block;           // each run of so many channels is multiplied by Sylvester's matrix of ones and minus ones
} RowTransform;

// out = activations @ weights', for some consecutive rows of the weights.
typedef struct {
  int bits;  // of a weight: 32 for float32, 8, or 4 with the first of a pair in the low half
  int channels;
  const char *activations;  // [rows, channels], from encode_row
  int64_t activations_stride;  // bytes
  int rows;
  const char *weights;  // [outputs, channels]; what follows them is prefetched
  int outputs;
  float *out;  // [rows, outputs], before the rows' steps and the weights' scales
  int64_t out_stride;  // floats
  int transposes;      // whether it pays to transpose the weights; encode_row must have been told the same
} Panel;

static inline int should_transpose(int64_t rows, int64_t channels, int64_t outputs, int bits) {
  return rows >= 24 && bits != 32 && channels % 16 == 0 && outputs % 16 == 0;
}

// out += weights @ values, in float32.
typedef struct {
  float *out;            // [rows, size]
  const float *weights;  // [rows, terms]
  int64_t weights_stride;
  const float *values;  // [terms, size]
  int64_t rows;
  int64_t terms;
  int64_t size;
} Weighted;

static inline int64_t encoded_bytes(int64_t channels, int bits) { return channels * (bits == 32 ? 4 : 2); }

// The greatest magnitude of a rounded activation, such that no sum of a quarter of the products overflows.
static inline int most_activation(int channels) {
  int most = INT32_MAX / 32 / (channels + 3);
  return most < INT16_MAX ? most : INT16_MAX;
}

static inline int integer_weight(const char *row, int at, int bits) {
  if (bits == 8) return ((const int8_t *)row)[at];
  int nibble = (uint8_t)row[at / 2] >> at % 2 * 4 & 15;
  return (nibble ^ 8) - 8;
}

#endif
