// Operations on one head, in plain C. Each instruction set compiles its own copy, under its TARGET.

#include "system.h"
#include "tile.h"

TARGET static float mean_square(const float *x, int size) {
  float sums[PADDING] = {0};  // side by side, so that the compiler may use vectors
  int at = 0;
  for (; at + PADDING <= size; at += PADDING) {
    for (int lane = 0; lane < PADDING; lane++) sums[lane] += x[at + lane] * x[at + lane];
  }
  float sum = 0;
  for (; at < size; at++) sum += x[at] * x[at];
  for (int lane = 0; lane < PADDING; lane++) sum += sums[lane];
  return sum / size;
}

// Non-negative floats order as their bits do, and an integer maximum may be reordered into vectors.
TARGET static float greatest_magnitude(const float *x, int size) {
  int32_t greatest = 0;
  for (int at = 0; at < size; at++) {
    int32_t bits;
    memcpy(&bits, x + at, sizeof bits);
    bits &= INT32_MAX;
    greatest = bits > greatest ? bits : greatest;
  }
  float result;
  memcpy(&result, &greatest, sizeof result);
  return result;
}

TARGET static void transform_head(float *restrict out, const float *restrict head, const HeadTransform *transform) {
  const float *restrict gains = transform->gains;
  const float *restrict cos = transform->cos;
  const float *restrict sin = transform->sin;
  int size = transform->size;
  int half = transform->frequencies;
  float factor = transform->factor;
  if (transform->epsilon >= 0) factor /= sqrtf(mean_square(head, size) + transform->epsilon);
  for (int at = 0; at < half; at++) {
    float x1 = head[at] * factor * gains[at];
    float x2 = head[half + at] * factor * gains[half + at];
    out[at] = x1 * cos[at] - x2 * sin[at];
    out[half + at] = x2 * cos[at] + x1 * sin[at];
  }
  for (int at = 2 * half; at < size; at++) out[at] = head[at] * factor * gains[at];
}

// Adding this leaves a float's nearest integer in its lowest bits.
#define ROUNDER 0x1.8p23f
#define SMALLEST_SCALE 1e-30f

TARGET static float round_head(int8_t *restrict out, const float *restrict head, int size) {
  float scale = greatest_magnitude(head, size) + SMALLEST_SCALE;
  float factor = 127 / scale;
  for (int at = 0; at < size; at++) {
    float shifted = head[at] * factor + ROUNDER;
    int32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    out[at] = (int8_t)bits;
  }
  return scale;
}
