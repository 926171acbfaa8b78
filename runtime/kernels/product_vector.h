// Products for any vector instruction set. Integer weights are widened to 16 bits as they are read.
//
// The file that includes this one has included tile_vector.h, and defines these:
//
//   Words widen_bytes(bytes)           2 * LANES of them
//   Integers add_products(sum, a, b)   adds each product of two Words to some lane
//
// A word of int4 weights holds four channels, and each shift takes out one. So encode_row puts the channels of each
// 8 * LANES in the order 0, 4, 8, ..., 1, 5, 9, ... The channels past the last whole step stay as they are.

enum {
  PANEL_ROWS = 5,     // of activations, at once; AVX2's registers hold no more sums
  PANEL_OUTPUTS = 2,  // likewise
  CHUNK = 512,        // channels of transposed weights at once; their sums fit in 32 bits
};

INLINE int channels_in_step(int bits) { return bits == 32 ? LANES : bits == 8 ? 2 * LANES : 8 * LANES; }

INLINE Floats gated(Floats x, Floats up, const float gate[2]) {
  Floats logit = x * (gate[0] + gate[1] * x * x);
  Floats decay = power_of_two((Floats)((Bits)logit | 1u << 31) * LOG2_E);  // e^-|logit|
  Integers negative = logit < 0;
  Floats numerator = (Floats)(((Integers)decay & negative) | ((Integers)splat(1) & ~negative));
  return x * up * numerator / (1 + decay);
}

TARGET static void gate_row(float *out, const float *x, const RowTransform *transform) {
  int at = 0;
  for (; at + LANES <= transform->size; at += LANES) {
    *(Floats *)(out + at) = gated(*(const Floats *)(x + at), *(const Floats *)(transform->up + at), transform->gate);
  }
  for (; at < transform->size; at++) out[at] = gated(splat(x[at]), splat(transform->up[at]), transform->gate)[0];
}

// The stages of a Hadamard transform that lie within one vector.
TARGET static void mix_lanes(float *row, int size) {
  Floats signs[LANES];
  EACH(first, LANES) EACH(second, LANES) signs[first][second] = __builtin_parity(first & second) ? -1 : 1;
  for (int at = 0; at < size; at += LANES) {
    Floats sum = splat(0);
    EACH(lane, LANES) sum = multiply_add(splat(row[at + lane]), signs[lane], sum);
    *(Floats *)(row + at) = sum;
  }
}

TARGET static void mix_vectors(Floats *row, int vectors, int half) {
  for (int at = 0; at < vectors; at++) {
    if (at & half) continue;
    Floats first = row[at];
    row[at] = first + row[at + half];
    row[at + half] = first - row[at + half];
  }
}

TARGET static void transform_row(float *out, const float *x, const RowTransform *transform) {
  int size = transform->size;
  if (transform->up) {
    gate_row(out, x, transform);
  } else {
    memcpy(out, x, size * sizeof(float));
  }
  normalise_row(out, transform);
  if (transform->block < LANES) {
    for (int half = 1; half < transform->block; half *= 2) add_and_subtract(out, size, half);
    return;
  }
  mix_lanes(out, size);
  for (int half = 1; half < transform->block / LANES; half *= 2) mix_vectors((Floats *)out, size / LANES, half);
}

TARGET static float encode_row(char *out, const float *row, int channels, int bits, int transposes) {
  if (bits == 32) {
    memcpy(out, row, channels * sizeof(float));
    return 1;
  }
  int16_t *words = (int16_t *)out;
  float scale = greatest_magnitude(row, channels) + SMALLEST_SCALE;
  if (transposes) {
    Floats factor = splat(MOST_ENCODED / scale);
    for (int at = 0; at < channels; at += LANES) encode(words + at, *(const Floats *)(row + at) * factor);
    return scale / MOST_ENCODED;
  }
  round_row(words, row, channels, most_activation(channels) / scale);
  for (int start = 0; bits == 4 && start + 8 * LANES <= channels; start += 8 * LANES) {
    int16_t step[2 * LANES][4];
    memcpy(step, words + start, sizeof step);
    EACH(nibble, 4) {
      for (int word = 0; word < 2 * LANES; word++) words[start + nibble * 2 * LANES + word] = step[word][nibble];
    }
  }
  return scale / most_activation(channels);
}

typedef Floats Sums[PANEL_ROWS][PANEL_OUTPUTS];  // of integers too, as their bits

// One vector of each row's activations, against one of each output's weights.
INLINE void add_step(Sums sums, const char *activations, int64_t stride, const Words *weights, int rows, int bits) {
  EACH(row, rows) {
    Words left = *(const Words *)(activations + row * stride);
    EACH(output, PANEL_OUTPUTS) {
      Floats *sum = &sums[row][output];
      if (bits == 32) {
        *sum = multiply_add((Floats)left, (Floats)weights[output], *sum);
      } else {
        *sum = (Floats)add_products((Integers)*sum, left, weights[output]);
      }
    }
  }
}

typedef struct {
  const char *next;
  int64_t bytes;  // for each step
} Prefetch;

// `rows` and `bits` are constants, so that the sums stay in registers.
INLINE void sum_steps(Sums sums, const Panel *panel, const char *const *weights, Prefetch *ahead, int rows, int bits) {
  int64_t stride = panel->activations_stride;
  int64_t step_bytes = channels_in_step(bits) * bits / 8;
  int parts = bits == 4 ? 4 : 1;
  int64_t end = panel->channels / channels_in_step(bits) * step_bytes;
  const char *activations = panel->activations;
  const char *prefetched = ahead->next;
  EACH(row, rows) EACH(output, PANEL_OUTPUTS) sums[row][output] = splat(0);
  for (int64_t at = 0; at < end; at += step_bytes) {
    __builtin_prefetch(prefetched);
    if (PANEL_OUTPUTS * step_bytes > LINE_BYTES) __builtin_prefetch(prefetched + LINE_BYTES);
    prefetched += ahead->bytes;
    EACH(part, parts) {
      Words right[PANEL_OUTPUTS];
      EACH(output, PANEL_OUTPUTS) {
        const char *bytes = weights[output] + at;
        if (bits == 8) right[output] = widen_bytes(bytes);
        if (bits == 4) right[output] = (Words)(*(const UnsignedWords *)bytes << (12 - 4 * part)) >> 12;
        if (bits == 32) right[output] = *(const Words *)bytes;
      }
      add_step(sums, activations, stride, right, rows, bits);
      activations += sizeof(Words);
    }
  }
  ahead->next = prefetched;
}

INLINE void multiply_group(const Panel *panel, Prefetch *ahead, int rows, int bits) {
  int64_t row_bytes = (int64_t)panel->channels * bits / 8;
  int whole = panel->channels - panel->channels % channels_in_step(bits);
  for (int first = 0; first < panel->outputs; first += PANEL_OUTPUTS) {
    int outputs[PANEL_OUTPUTS];  // past the end, the last is done again
    const char *weights[PANEL_OUTPUTS];
    EACH(output, PANEL_OUTPUTS) {
      outputs[output] = first + output < panel->outputs ? first + output : first;
      weights[output] = panel->weights + outputs[output] * row_bytes;
    }
    Sums sums;
    sum_steps(sums, panel, weights, ahead, rows, bits);
    EACH(row, rows) EACH(output, PANEL_OUTPUTS) {
      Floats lanes = bits == 32 ? sums[row][output] : __builtin_convertvector((Integers)sums[row][output], Floats);
      panel->out[row * panel->out_stride + outputs[output]] = sum_of_lanes(lanes);
    }
  }
  for (int row = 0; whole < panel->channels && row < rows; row++) {
    const char *activations = panel->activations + row * panel->activations_stride;
    for (int output = 0; output < panel->outputs; output++) {
      const char *weights = panel->weights + output * row_bytes;
      panel->out[row * panel->out_stride + output] += dot_from(whole, activations, weights, panel->channels, bits);
    }
  }
}

// The groups of rows share the prefetching of the next panel, so that memory is busy all the time.
INLINE void multiply_groups(const Panel *panel, int bits) {
  int groups = (panel->rows + PANEL_ROWS - 1) / PANEL_ROWS;
  int64_t row_bytes = (int64_t)panel->channels * bits / 8;
  int64_t step_bytes = PANEL_OUTPUTS * channels_in_step(bits) * bits / 8;
  int64_t lead = groups > 1 ? panel->outputs : PANEL_OUTPUTS;  // rows of weights
  Prefetch ahead = {panel->weights + lead * row_bytes, (step_bytes + groups - 1) / groups};
  for (int index = 0; index < groups; index++) {
    int first = panel->rows * index / groups;
    Panel group = *panel;
    group.activations += first * panel->activations_stride;
    group.out += first * panel->out_stride;
    int count = panel->rows * (index + 1) / groups - first;
    if (count == 1) multiply_group(&group, &ahead, 1, bits);
    if (count == 2) multiply_group(&group, &ahead, 2, bits);
    if (count == 3) multiply_group(&group, &ahead, 3, bits);
    if (count == 4) multiply_group(&group, &ahead, 4, bits);
    if (count == 5) multiply_group(&group, &ahead, 5, bits);
  }
}

// To [quads of channels, vectors of outputs], as attention packs its keys.
INLINE void transpose_weights(Quad *out, const char *weights, int row_bytes, int depth, int vectors, int bits) {
  char unpacked[LANES * CHUNK];
  for (int vector = 0; vector < vectors; vector++) {
    const char *rows = weights + (int64_t)vector * LANES * row_bytes;
    for (int row = 0; bits == 4 && row < LANES; row++) {
      for (int at = 0; at < depth / 2; at++) {
        uint8_t pair = rows[row * row_bytes + at];
        unpacked[row * CHUNK + 2 * at] = (int8_t)(pair << 4) >> 4;
        unpacked[row * CHUNK + 2 * at + 1] = (int8_t)pair >> 4;
      }
    }
    for (int at = 0; at < depth; at += 16) {
      Integers words[4];
      transpose(words, (bits == 4 ? unpacked : rows) + at, bits == 4 ? CHUNK : row_bytes);
      EACH(index, 4) out[(at / 4 + index) * vectors + vector] = pack_keys(words[index]);
    }
  }
}

// Each lane then sums one output, so nothing is widened in the loop, or summed across lanes after it.
TARGET static void multiply_transposed(const Panel *panel) {
  static const float ONES[ROWS] = {1, 1, 1, 1};
  Quad packed[CHUNK / 4 * COLUMNS];
  int row_bytes = panel->channels * panel->bits / 8;
  for (int first = 0; first < panel->outputs; first += COLUMNS * LANES) {
    const char *weights = panel->weights + (int64_t)first * row_bytes;
    int vectors = panel->outputs - first < COLUMNS * LANES ? (panel->outputs - first) / LANES : COLUMNS;
    for (int start = 0; start < panel->channels; start += CHUNK) {
      int depth = panel->channels - start < CHUNK ? panel->channels - start : CHUNK;
      transpose_weights(packed, weights + start * panel->bits / 8, row_bytes, depth, vectors, panel->bits);
      for (int row = 0; row < panel->rows; row += ROWS) {
        Product product = {
            .left = panel->activations + row * panel->activations_stride + start * sizeof(int16_t),
            .left_stride = (int)panel->activations_stride,
            .depth = depth,
            .right = packed,
            .vectors = vectors,
            .out = panel->out + row * panel->out_stride + first,
            .out_stride = (int)panel->out_stride,
            .decays = start ? ONES : NULL,
            .gains = ONES,
            .prefetched = weights + vectors * LANES * (row_bytes + start * panel->bits / 8),
        };
        multiply(&product, 1, panel->rows - row);
      }
    }
  }
}

TARGET static void multiply_panel(const Panel *panel) {
  if (panel->transposes) {
    multiply_transposed(panel);
    return;
  }
  if (panel->bits == 4) multiply_groups(panel, 4);
  if (panel->bits == 8) multiply_groups(panel, 8);
  if (panel->bits == 32) multiply_groups(panel, 32);
}

// `rows` and `columns` are constants, so that the sums stay in registers.
INLINE void add_weighted_tile(const Weighted *sum, int64_t first_row, int64_t first, int rows, int columns) {
  const float *weights = sum->weights + first_row * sum->weights_stride;
  const float *values = sum->values + first;
  float *out = sum->out + first_row * sum->size + first;
  Floats sums[ROWS][2 * COLUMNS];
  EACH(row, rows) EACH(column, columns) sums[row][column] = ((const Floats *)(out + row * sum->size))[column];
  for (int64_t term = 0; term < sum->terms; term++) {
    EACH(row, rows) {
      Floats weight = splat(weights[row * sum->weights_stride + term]);
      const Floats *vectors = (const Floats *)values;
      EACH(column, columns) sums[row][column] = multiply_add(weight, vectors[column], sums[row][column]);
    }
    values += sum->size;
  }
  EACH(row, rows) EACH(column, columns) ((Floats *)(out + row * sum->size))[column] = sums[row][column];
}

INLINE void add_weighted_rows(const Weighted *sum, int64_t first_row, int rows, int columns) {
  int64_t at = 0;
  for (; at + columns * LANES <= sum->size; at += columns * LANES) add_weighted_tile(sum, first_row, at, rows, columns);
  for (; at + LANES <= sum->size; at += LANES) add_weighted_tile(sum, first_row, at, rows, 1);
}

TARGET static void add_weighted(const Weighted *given) {
  Weighted sum = *given;  // so that no store can change it
  if (sum.rows <= ROWS) {  // the tiles would stride through memory that nothing has read yet
    const char *end = (const char *)(sum.values + sum.terms * sum.size);
    for (const char *line = (const char *)sum.values; line < end; line += LINE_BYTES) __builtin_prefetch(line, 0, 2);
  }
  int64_t row = 0;
  for (; row + ROWS <= sum.rows; row += ROWS) add_weighted_rows(&sum, row, ROWS, COLUMNS);
  for (; row + 2 <= sum.rows; row += 2) add_weighted_rows(&sum, row, 2, 2 * COLUMNS);
  if (row < sum.rows) add_weighted_rows(&sum, row, 1, 2 * COLUMNS);
  add_weighted_from(sum.size - sum.size % LANES, &sum);
}
