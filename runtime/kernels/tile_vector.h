// A tile of attention for any vector instruction set. Both products keep their sums in lanes, so none is summed across.
//
// With an int8 cache they are integer products. The left side (queries, then weights) is rounded to 16 bits. The right
// side (keys, then values) is packed in quads: four steps along the sum, for LANES columns.
//
// The file that includes this one defines COLUMNS, the vectors of sums for each row, and these:
//
//   multiply_add(a, b, c), maximum(a, b), greatest_lane(x), sum_of_lanes(x)
//   transpose(out, rows, stride)     lane i of out[j] is word j of row i, for four words of LANES rows
//   Quad pack_keys(words)            from lanes that each hold four int8 channels of one slot
//   Quad pack_values(rows, stride)   from LANES int8 channels of four slots
//   encode(out, x)                   rounds LANES floats, each four into eight bytes in the order that add_quad wants
//   Sum add_quad(sum, quad, left)    with eight such bytes
//   Floats total(sum)

enum {
  ROWS = 4,               // of the left side, at once
  MOST_ENCODED = 0x7f00,  // an int16, and also two int8 digits
  LINE_BYTES = 64,
};

// 2^x, for x <= 0, within 4e-6. It stops at 2^-60, which counts for nothing and keeps products from being subnormal.
INLINE Floats power_of_two(Floats x) {
  x = maximum(x, splat(-60));
  Floats shifted = x + ROUNDER;
  Floats fraction = x - (shifted - ROUNDER);
  Floats series = splat(1.3333558e-3f);  // ln(2)^k / k!
  series = multiply_add(series, fraction, splat(9.6181291e-3f));
  series = multiply_add(series, fraction, splat(5.5504109e-2f));
  series = multiply_add(series, fraction, splat(2.4022651e-1f));
  series = multiply_add(series, fraction, splat(6.9314718e-1f));
  series = multiply_add(series, fraction, splat(1));
  return (Floats)((Bits)series + ((Bits)shifted << 23));
}

// out = decay * out + gain * (left @ right), with one decay and one gain for each row.
typedef struct {
  const char *left;  // float32 or encoded [rows, depth]
  int left_stride;   // bytes
  int depth;
  const void *right;  // Floats [depth, vectors] or Quad [depth / 4, vectors]
  int vectors;
  float *out;
  int out_stride;       // floats
  const float *decays;  // null to overwrite
  const float *gains;
  const char *prefetched;  // one line is fetched from here on for each step along the sum
} Product;

INLINE void store_sum(const Product *p, int row, int vector, Floats sum) {
  Floats *out = (Floats *)(p->out + row * p->out_stride) + vector;
  sum *= p->gains[row];
  *out = p->decays ? multiply_add(*out, splat(p->decays[row]), sum) : sum;
}

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define EACH(index, count) UNROLLED for (int index = 0; index < (count); index++)

// `rows` and `columns` are constants, so that the sums stay in registers.
INLINE void multiply_integers(Product *p, int first, int rows, int columns) {
  Sum sums[ROWS][COLUMNS];
  EACH(row, rows) EACH(column, columns) sums[row][column] = (Sum){0};
  const Quad *right = (const Quad *)p->right + first;
  const char *prefetched = p->prefetched;
  for (int at = 0; at < p->depth; at += 4) {
    EACH(line, (columns * LANES * 4 + LINE_BYTES - 1) / LINE_BYTES) {
      __builtin_prefetch(prefetched + line * LINE_BYTES, 0, 2);
    }
    prefetched += columns * LANES * 4;
    EACH(row, rows) {
      const int16_t *left = (const int16_t *)(p->left + row * p->left_stride) + at;
      EACH(column, columns) sums[row][column] = add_quad(sums[row][column], right[column], left);
    }
    right += p->vectors;
  }
  p->prefetched = prefetched;
  EACH(row, rows) EACH(column, columns) store_sum(p, row, first + column, total(sums[row][column]));
}

INLINE void multiply_floats(Product *p, int first, int rows, int columns) {
  Floats sums[ROWS][COLUMNS];
  EACH(row, rows) EACH(column, columns) sums[row][column] = splat(0);
  const Floats *right = (const Floats *)p->right + first;
  for (int at = 0; at < p->depth; at++) {
    EACH(row, rows) {
      Floats left = splat(((const float *)(p->left + row * p->left_stride))[at]);
      EACH(column, columns) sums[row][column] = multiply_add(left, right[column], sums[row][column]);
    }
    right += p->vectors;
  }
  EACH(row, rows) EACH(column, columns) store_sum(p, row, first + column, sums[row][column]);
}

INLINE void multiply_columns(Product *p, int is_int8, int first, int rows, int columns) {
  if (is_int8) {
    multiply_integers(p, first, rows, columns);
  } else {
    multiply_floats(p, first, rows, columns);
  }
}

INLINE void multiply_rows(Product p, int is_int8, int rows) {
  int first = 0;
  for (; first + COLUMNS <= p.vectors; first += COLUMNS) multiply_columns(&p, is_int8, first, rows, COLUMNS);
  for (; first < p.vectors; first++) multiply_columns(&p, is_int8, first, rows, 1);
}

TARGET static void multiply(const Product *p, int is_int8, int rows) {
  switch (rows) {
    case 1:
      multiply_rows(*p, is_int8, 1);
      break;
    case 2:
      multiply_rows(*p, is_int8, 2);
      break;
    case 3:
      multiply_rows(*p, is_int8, 3);
      break;
    default:
      multiply_rows(*p, is_int8, ROWS);
  }
}

// To [words of a key, vectors of slots].
INLINE void transpose_keys(void *out, const Tile *tile, int row_bytes, int is_int8) {
  int vectors = tile->slots / LANES;
  for (int vector = 0; vector < vectors; vector++) {
    const char *rows = tile->keys + vector * LANES * row_bytes;
    for (int word = 0; word < row_bytes / 4; word += 4) {
      Integers words[4];
      transpose(words, rows + 4 * word, row_bytes);
      EACH(index, 4) {
        int at = (word + index) * vectors + vector;
        if (is_int8) {
          ((Quad *)out)[at] = pack_keys(words[index]);
        } else {
          ((Integers *)out)[at] = words[index];
        }
      }
    }
  }
}

// To [quads of slots, vectors of channels].
INLINE void interleave_values(Quad *out, const Tile *tile, int width) {
  for (int slot = 0; slot < tile->slots; slot += 4) {
    const int8_t *rows = (const int8_t *)tile->values + slot * width;
    for (int at = 0; at < width; at += LANES) *out++ = pack_values(rows + at, width);
  }
}

// Turns one query's products into weights, in place, with 1 for the tile's best score. Adds them to its softmax, and
// gives the factors for its result so far and for this tile's.
INLINE void weigh(Queries *queries, int index, const Tile *tile, Floats *scores, int is_int8, float *decay,
                  float *gain) {
  int vectors = tile->slots / LANES;
  const Floats *mask = (const Floats *)tile->masks[index];
  const Floats *scales = (const Floats *)tile->key_scales;
  Floats peaks = splat(MASK_VALUE);
  for (int at = 0; at < vectors; at++) {
    if (is_int8) scores[at] *= scales[at];
    scores[at] += mask[at];
    peaks = maximum(peaks, scores[at]);
  }
  float peak = greatest_lane(peaks);
  Floats sums = splat(0);
  for (int at = 0; at < vectors; at++) {
    scores[at] = power_of_two(scores[at] - peak);
    sums += scores[at];
  }
  float earlier_peak = queries->peaks[index];
  float ratio = power_of_two(splat(-__builtin_fabsf(peak - earlier_peak)))[0];
  int rises = peak > earlier_peak;
  *decay = rises ? ratio : 1;
  *gain = rises ? 1 : ratio;
  queries->peaks[index] = rises ? peak : earlier_peak;
  queries->sums[index] = queries->sums[index] * *decay + sum_of_lanes(sums) * *gain;
}

INLINE void attend_typed(Queries *queries, const Tile *tile, void *packed, int is_int8) {
  int width = queries->width;
  int slots = tile->slots;
  char *weights = (char *)packed + sizeof(float) * TILE_SLOTS * width;
  int left_size = is_int8 ? sizeof(int16_t) : sizeof(float);
  float decays[BLOCK_QUERIES];
  float gains[BLOCK_QUERIES];
  _Alignas(LINE_BYTES) float scores[ROWS * TILE_SLOTS];
  static const float ONES[ROWS] = {1, 1, 1, 1};

  // The scale of each slot's values joins its weight, so that one step serves the whole sum.
  float greatest_scale = is_int8 ? greatest_magnitude(tile->value_scales, slots) + SMALLEST_SCALE : 1;
  float weight_factor = MOST_ENCODED / greatest_scale;

  transpose_keys(packed, tile, is_int8 ? width : 4 * width, is_int8);
  for (int first = 0; first < queries->count; first += ROWS) {
    int rows = queries->count - first < ROWS ? queries->count - first : ROWS;
    Product product = {
        .left = (is_int8 ? (char *)queries->encoded : (char *)queries->rows) + first * width * left_size,
        .left_stride = width * left_size,
        .depth = width,
        .right = packed,
        .vectors = slots / LANES,
        .out = is_int8 ? scores : (float *)weights + first * TILE_SLOTS,
        .out_stride = TILE_SLOTS,
        .gains = is_int8 ? queries->steps + first : ONES,
        .prefetched = tile->values,
    };
    multiply(&product, is_int8, rows);
    for (int index = first; index < first + rows; index++) {
      Floats *row = (Floats *)(product.out + (index - first) * TILE_SLOTS);
      weigh(queries, index, tile, row, is_int8, &decays[index], &gains[index]);
      if (!is_int8) continue;
      gains[index] *= greatest_scale * (1.0f / MOST_ENCODED / 127);
      for (int at = 0; at < slots / LANES; at++) {
        Floats factors = ((const Floats *)tile->value_scales)[at] * weight_factor;
        encode((int16_t *)weights + index * TILE_SLOTS + at * LANES, row[at] * factors);
      }
    }
  }

  if (is_int8) interleave_values(packed, tile, width);
  for (int first = 0; first < queries->count; first += ROWS) {
    Product product = {
        .left = weights + first * TILE_SLOTS * left_size,
        .left_stride = TILE_SLOTS * left_size,
        .depth = slots,
        .right = is_int8 ? packed : tile->values,
        .vectors = width / LANES,
        .out = queries->results + first * width,
        .out_stride = width,
        .decays = decays + first,
        .gains = gains + first,
        .prefetched = tile->next_keys,
    };
    multiply(&product, is_int8, queries->count - first);
  }
}

TARGET static void attend_tile(Queries *queries, const Tile *tile, void *scratch) {
  if (tile->key_scales) {
    attend_typed(queries, tile, scratch, 1);
  } else {
    attend_typed(queries, tile, scratch, 0);
  }
}

TARGET static void encode_queries(Queries *queries) {
  int width = queries->width;
  int most = INT32_MAX / 129 / width;  // so that no sum overflows
  if (most > MOST_ENCODED) most = MOST_ENCODED;
  for (int index = 0; index < queries->count; index++) {
    const float *row = queries->rows + index * width;
    float scale = greatest_magnitude(row, width) + SMALLEST_SCALE;
    float factor = most / scale;
    queries->steps[index] = scale / (127.0f * most);
    for (int at = 0; at < width; at += LANES) {
      encode(queries->encoded + index * width + at, *(const Floats *)(row + at) * factor);
    }
  }
}
