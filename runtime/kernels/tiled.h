// Products of many rows by int8 weights, with activations rounded to 8 bits, as AMX's tiles want them.

#ifndef EVERLITE_TILED_H_
#define EVERLITE_TILED_H_

#include "system.h"
#include "weights.h"

enum {
  TILE_CHANNELS = 64,  // the channels come in multiples of this
  TILE_OUTPUTS = 32,   // and the outputs of this
  TILE_ROWS = 32,      // a task's buffers have room for a multiple of this
  LEAST_TILED_BLOCK = 16,
};

// What is done to a row of x, in this order, and to a row of the residual.
typedef struct {
  float gate[2];           // unless both are 0, x becomes x * sigmoid(x * (gate[0] + gate[1] * x^2))
  float epsilon;           // of a LayerNorm; negative for none
  int32_t block;           // after the gains, each run of so many channels is multiplied by Sylvester's matrix
  float residual_epsilon;  // of a LayerNorm, before the residual's gains
} TiledSettings;

// A row's LayerNorm is (x - mean) * factor.
typedef struct {
  float mean;
  float factor;
} Moments;

// Some rows against some outputs. The matrices start at its first row.
typedef struct {
  TiledSettings settings;
  Weights weights;
  const float *x;               // [rows, channels]
  const float *gains;           // [channels]
  const float *bias;            // [all outputs]
  const float *residual;        // [rows, all outputs], or null
  const float *residual_gains;  // [all outputs]
  float *out;                   // [rows, all outputs]
  int64_t rows;
  int64_t first_output;
  int64_t end_output;
  // Scratch memory.
  float *row;        // [channels]
  int8_t *rounded;   // [rows, channels], in any order
  int8_t *panel;     // [TILE_OUTPUTS, channels], likewise
  float *steps;      // [rows]
  Moments *moments;  // [rows], of the residual
} TiledTask;

// Whether that instruction set runs the operator on AMX here. Anywhere else it is plain C.
EVERLITE_API int everlite_has_tiles(int instruction_set);

int uses_amx(const InstructionSet *set);
void run_on_amx(const TiledTask *task);

#endif
