// The part of attention that each instruction set does in its own way: some queries against one tile of slots.

#ifndef EVERLITE_TILE_H_
#define EVERLITE_TILE_H_

#include <stdint.h>

#include "product.h"

enum {
  TILE_SLOTS = 128,
  BLOCK_QUERIES = 96,  // most that share one reading of a tile
  PADDING = 16,        // slots and channels come in multiples of this, filled up with zeros
};

#define MASK_VALUE -1e30f
#define LOG2_E 1.44269504f

// Queries of one KV head, with their softmax over the tiles so far. Scores are in base 2.
typedef struct {
  int count;
  int width;         // the head size, padded
  float *rows;       // [count, width]
  int16_t *encoded;  // [count, width]; with `steps`, the rows as an instruction set wants them for an int8 cache
  float *steps;      // [count]
  float *peaks;      // [count], the greatest score
  float *sums;       // [count], of 2^(score - peak)
  float *results;    // [count, width], the sum of 2^(score - peak) * value
} Queries;

typedef struct {
  int slots;                  // padded, and at most TILE_SLOTS
  const char *keys;           // int8 or float32 [slots, width]
  const char *values;         // the same
  const float *key_scales;    // [slots], or null for float32
  const float *value_scales;  // the same
  const float *const *masks;  // for each query: [slots], added to its scores
  const char *next_keys;      // where the next tile may start, to prefetch
} Tile;

// What is done to a head of q or k before attention.
typedef struct {
  int size;
  float epsilon;       // of an RMS norm; negative for none
  const float *gains;  // [size]
  float factor;        // one more gain, for all channels
  int frequencies;     // channels i and i + frequencies turn together
  const float *cos;
  const float *sin;
} HeadTransform;

typedef struct {
  const char *name;
  int features;  // that the processor must have
  void (*transform_head)(float *out, const float *head, const HeadTransform *transform);
  float (*round_head)(int8_t *out, const float *head, int size);  // returns the scale
  void (*encode_queries)(Queries *queries);
  void (*attend_tile)(Queries *queries, const Tile *tile, void *scratch);
  void (*transform_row)(float *out, const float *x, const RowTransform *transform);
  float (*encode_row)(char *out, const float *row, int channels, int bits, int transposes);  // returns the step
  void (*multiply_panel)(const Panel *panel);
  void (*add_weighted)(const Weighted *sum);
} InstructionSet;

// Each instruction set's file has functions of these names.
#define FUNCTIONS \
  transform_head, round_head, encode_queries, attend_tile, transform_row, encode_row, multiply_panel, add_weighted

// For a tile's keys or values in another order, and the weights of all queries.
static inline int64_t tile_scratch_bytes(int64_t width) { return sizeof(float) * TILE_SLOTS * (width + BLOCK_QUERIES); }

extern const InstructionSet PLAIN, AVX2, AVX512, NEON, NEON_DOT;

#endif
