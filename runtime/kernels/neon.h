// What NEON does in the same way with dot products and without.

#include <arm_neon.h>

#define TARGET
#define LANES 4
#define COLUMNS 2
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats maximum(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float greatest_lane(Floats x) { return vmaxvq_f32((float32x4_t)x); }
INLINE float sum_of_lanes(Floats x) { return vaddvq_f32((float32x4_t)x); }
INLINE int16x4_t round_to_int16(Floats x) { return vmovn_s32(vcvtnq_s32_f32((float32x4_t)x)); }

INLINE void transpose(Integers out[4], const char *rows, int stride) {
  int32x4_t a = (int32x4_t)vld1q_s8((const int8_t *)rows);
  int32x4_t b = (int32x4_t)vld1q_s8((const int8_t *)rows + stride);
  int32x4_t c = (int32x4_t)vld1q_s8((const int8_t *)rows + 2 * stride);
  int32x4_t d = (int32x4_t)vld1q_s8((const int8_t *)rows + 3 * stride);
  int32x4x2_t ac = vzipq_s32(a, c);
  int32x4x2_t bd = vzipq_s32(b, d);
  out[0] = (Integers)vzip1q_s32(ac.val[0], bd.val[0]);
  out[1] = (Integers)vzip2q_s32(ac.val[0], bd.val[0]);
  out[2] = (Integers)vzip1q_s32(ac.val[1], bd.val[1]);
  out[3] = (Integers)vzip2q_s32(ac.val[1], bd.val[1]);
}

// Four bytes of each of four rows.
INLINE int8x16_t load_square(const int8_t *rows, int stride) {
  Integers words;
  for (int row = 0; row < 4; row++) words[row] = *(const Word *)(rows + row * stride);
  return (int8x16_t)words;
}

INLINE int8x16_t transpose_square(int8x16_t bytes) {
  return vqtbl1q_s8(bytes, (uint8x16_t){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
}

INLINE Words widen_bytes(const char *bytes) { return (Words)vmovl_s8(vld1_s8((const int8_t *)bytes)); }

INLINE Integers add_products(Integers sum, Words a, Words b) {
  int32x4_t low = vmlal_s16((int32x4_t)sum, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return (Integers)vmlal_high_s16(low, (int16x8_t)a, (int16x8_t)b);
}
