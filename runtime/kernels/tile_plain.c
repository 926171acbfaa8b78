// A tile of attention in plain C. It states the maths that the vector versions follow.

#define TARGET
#include "head.h"
#include "row.h"
#include "product_plain.h"

static float element(const char *rows, const float *scales, int width, int slot, int channel) {
  if (!scales) return ((const float *)rows)[slot * width + channel];
  return ((const int8_t *)rows)[slot * width + channel] * (scales[slot] / 127);
}

static void attend_tile(Queries *queries, const Tile *tile, void *scratch) {
  int width = queries->width;
  float *scores = scratch;
  for (int index = 0; index < queries->count; index++) {
    const float *query = queries->rows + index * width;
    float *result = queries->results + index * width;

    float peak = queries->peaks[index];
    for (int slot = 0; slot < tile->slots; slot++) {
      float score = 0;
      for (int at = 0; at < width; at++) score += query[at] * element(tile->keys, tile->key_scales, width, slot, at);
      scores[slot] = score + tile->masks[index][slot];
      if (scores[slot] > peak) peak = scores[slot];
    }

    float decay = exp2f(queries->peaks[index] - peak);
    queries->peaks[index] = peak;
    queries->sums[index] *= decay;
    for (int at = 0; at < width; at++) result[at] *= decay;

    for (int slot = 0; slot < tile->slots; slot++) {
      float weight = exp2f(scores[slot] - peak);
      queries->sums[index] += weight;
      for (int at = 0; at < width; at++) {
        result[at] += weight * element(tile->values, tile->value_scales, width, slot, at);
      }
    }
  }
}

static void encode_queries(Queries *queries) { (void)queries; }

const InstructionSet PLAIN = {"plain", 0, FUNCTIONS};
