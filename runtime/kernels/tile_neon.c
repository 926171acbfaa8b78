// NEON without dot products, as on the Cortex-A53 and A72. Its products take int16.

#ifdef __aarch64__
#include "neon.h"

typedef struct {
  int16x8_t first;  // steps 0 and 1 of the four
  int16x8_t second;
} Quad;

typedef int32x4_t Sum;

INLINE Quad widen(int8x16_t steps) { return (Quad){vmovl_s8(vget_low_s8(steps)), vmovl_high_s8(steps)}; }
INLINE Quad pack_keys(Integers words) { return widen(transpose_square((int8x16_t)words)); }
INLINE Quad pack_values(const int8_t *rows, int stride) { return widen(load_square(rows, stride)); }
INLINE void encode(int16_t *out, Floats x) { vst1_s16(out, round_to_int16(x)); }

INLINE Sum add_quad(Sum sum, Quad quad, const int16_t *left) {
  int16x4_t factors = vld1_s16(left);
  sum = vmlal_lane_s16(sum, vget_low_s16(quad.first), factors, 0);
  sum = vmlal_high_lane_s16(sum, quad.first, factors, 1);
  sum = vmlal_lane_s16(sum, vget_low_s16(quad.second), factors, 2);
  return vmlal_high_lane_s16(sum, quad.second, factors, 3);
}

INLINE Floats total(Sum sum) { return (Floats)vcvtq_f32_s32(sum); }

#include "tile_vector.h"
#include "product_vector.h"

const InstructionSet NEON = {"neon", 0, FUNCTIONS};
#endif
