// NEON with dot products, which take int8. So a number on the left is two digits: 256 * high + low.

#ifdef __aarch64__
#include "neon.h"

typedef int8x16_t Quad;

typedef struct {
  int32x4_t high;
  int32x4_t low;
} Sum;

INLINE Quad pack_keys(Integers words) { return (Quad)words; }
INLINE Quad pack_values(const int8_t *rows, int stride) { return transpose_square(load_square(rows, stride)); }

// Four high digits, then four low ones.
INLINE void encode(int16_t *out, Floats x) {
  int16x4_t numbers = round_to_int16(x);
  vst1_s8((int8_t *)out, vmovn_s16(vcombine_s16(vrshr_n_s16(numbers, 8), numbers)));
}

// In assembly, since older compilers offer the intrinsic only to a build that requires the instruction everywhere.
INLINE Sum add_quad(Sum sum, Quad quad, const int16_t *left) {
  int8x8_t digits = vld1_s8((const int8_t *)left);
  __asm__(
      ".arch armv8.4-a+simd\n"  // includes dot products; clang 14 ignores "+dotprod"
      "sdot %0.4s, %2.16b, %3.4b[0]\n"
      "sdot %1.4s, %2.16b, %3.4b[1]"
      : "+&w"(sum.high), "+&w"(sum.low)
      : "w"(quad), "w"(digits));
  return sum;
}

INLINE Floats total(Sum sum) { return (Floats)vcvtq_f32_s32(vaddq_s32(vshlq_n_s32(sum.high, 8), sum.low)); }

#include "tile_vector.h"
#include "product_vector.h"

const InstructionSet NEON_DOT = {"neon-dot", HAS_DOT_PRODUCT, FUNCTIONS};
#endif
