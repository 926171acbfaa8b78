// AVX-512 with VNNI, whose products take pairs of int16.

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#define LANES 16
#define COLUMNS 4
#include "vector.h"

typedef struct {
  __m512i even;  // steps 0 and 2 of the four
  __m512i odd;
} Quad;

typedef Integers Sum;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE float greatest_lane(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float sum_of_lanes(Floats x) { return _mm512_reduce_add_ps(x); }

INLINE __m128i load_block(const void *bytes) { return _mm_loadu_si128(bytes); }

INLINE __m512i every_fourth_row(const char *rows, int stride) {
  __m512i blocks = _mm512_castsi128_si512(load_block(rows));
  blocks = _mm512_mask_broadcast_i32x4(blocks, 0x00f0, load_block(rows + 4 * stride));
  blocks = _mm512_mask_broadcast_i32x4(blocks, 0x0f00, load_block(rows + 8 * stride));
  return _mm512_mask_broadcast_i32x4(blocks, 0xf000, load_block(rows + 12 * stride));
}

INLINE void transpose(Integers out[4], const char *rows, int stride) {
  __m512i a = every_fourth_row(rows, stride);
  __m512i b = every_fourth_row(rows + stride, stride);
  __m512i c = every_fourth_row(rows + 2 * stride, stride);
  __m512i d = every_fourth_row(rows + 3 * stride, stride);
  __m512i low_ab = _mm512_unpacklo_epi32(a, b);
  __m512i low_cd = _mm512_unpacklo_epi32(c, d);
  __m512i high_ab = _mm512_unpackhi_epi32(a, b);
  __m512i high_cd = _mm512_unpackhi_epi32(c, d);
  out[0] = (Integers)_mm512_unpacklo_epi64(low_ab, low_cd);
  out[1] = (Integers)_mm512_unpackhi_epi64(low_ab, low_cd);
  out[2] = (Integers)_mm512_unpacklo_epi64(high_ab, high_cd);
  out[3] = (Integers)_mm512_unpackhi_epi64(high_ab, high_cd);
}

INLINE Quad pack_keys(Integers words) {
  __m512i bytes = (__m512i)words;
  return (Quad){_mm512_srai_epi16(_mm512_slli_epi16(bytes, 8), 8), _mm512_srai_epi16(bytes, 8)};
}

INLINE __m512i pair_rows(const int8_t *first, const int8_t *second) {
  __m128i a = load_block(first);
  __m128i b = load_block(second);
  return _mm512_cvtepi8_epi16(_mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b)));
}

INLINE Quad pack_values(const int8_t *rows, int stride) {
  return (Quad){pair_rows(rows, rows + 2 * stride), pair_rows(rows + stride, rows + 3 * stride)};
}

INLINE void encode(int16_t *out, Floats x) {
  __m512i words = _mm512_shuffle_epi32(_mm512_cvtps_epi32(x), (_MM_PERM_ENUM)_MM_SHUFFLE(3, 1, 2, 0));
  _mm256_storeu_si256((__m256i *)out, _mm512_cvtepi32_epi16(words));
}

// In assembly, since Clang would split each instruction into a product and a sum.
INLINE Sum add_pair(Sum sum, __m512i right, __m512i left) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
  return sum;
}

INLINE Sum add_quad(Sum sum, Quad quad, const int16_t *left) {
  const Word *pairs = (const Word *)left;
  sum = add_pair(sum, quad.even, _mm512_set1_epi32(pairs[0]));
  return add_pair(sum, quad.odd, _mm512_set1_epi32(pairs[1]));
}

INLINE Floats total(Sum sum) { return _mm512_cvtepi32_ps((__m512i)sum); }

INLINE Words widen_bytes(const char *bytes) {
  return (Words)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)bytes));
}

INLINE Integers add_products(Integers sum, Words a, Words b) { return add_pair(sum, (__m512i)a, (__m512i)b); }

#include "tile_vector.h"
#include "product_vector.h"

const InstructionSet AVX512 = {"avx512-vnni", HAS_AVX512_VNNI, FUNCTIONS};
#endif
