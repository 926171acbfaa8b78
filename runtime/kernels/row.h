// Operations on one row of activations, in plain C. Each instruction set compiles its own copy, under its TARGET.

TARGET static void normalise_row(float *restrict row, const RowTransform *transform) {
  const float *restrict gains = transform->gains;
  int size = transform->size;
  if (transform->epsilon >= 0) {
    float factor = 1 / sqrtf(mean_square(row, size) + transform->epsilon);
    for (int at = 0; at < size; at++) row[at] *= factor;
  }
  if (!gains) return;
  for (int at = 0; at < size; at++) row[at] *= gains[at];
}

// One stage of the fast Hadamard transform.
TARGET static inline void add_and_subtract(float *row, int size, int half) {
  for (int start = 0; start < size; start += 2 * half) {
    float *restrict first = row + start;
    float *restrict second = first + half;
    for (int at = 0; at < half; at++) {
      float sum = first[at] + second[at];
      second[at] = first[at] - second[at];
      first[at] = sum;
    }
  }
}

TARGET static inline int16_t round_activation(float x) {
  float shifted = x + ROUNDER;
  int32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  return (int16_t)bits;
}

TARGET static void round_row(int16_t *restrict out, const float *restrict row, int size, float factor) {
  for (int at = 0; at < size; at++) out[at] = round_activation(row[at] * factor);
}

// The sum of the products from channel `first` on.
TARGET static float dot_from(int first, const char *activations, const char *weights, int channels, int bits) {
  if (bits == 32) {
    float sum = 0;
    for (int at = first; at < channels; at++) sum += ((const float *)activations)[at] * ((const float *)weights)[at];
    return sum;
  }
  int64_t sum = 0;
  for (int at = first; at < channels; at++) {
    sum += ((const int16_t *)activations)[at] * integer_weight(weights, at, bits);
  }
  return (float)sum;
}

// For the columns from `first` on.
TARGET static void add_weighted_from(int64_t first, const Weighted *sum) {
  for (int64_t row = 0; first < sum->size && row < sum->rows; row++) {
    float *restrict out = sum->out + row * sum->size;
    for (int64_t term = 0; term < sum->terms; term++) {
      float weight = sum->weights[row * sum->weights_stride + term];
      for (int64_t at = first; at < sum->size; at++) out[at] += weight * sum->values[term * sum->size + at];
    }
  }
}
