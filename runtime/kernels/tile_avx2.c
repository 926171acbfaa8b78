// AVX2 with FMA, whose products take pairs of int16.

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define COLUMNS 2
#include "vector.h"

typedef struct {
  __m256i even;  // steps 0 and 2 of the four
  __m256i odd;
} Quad;

typedef Integers Sum;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

INLINE float greatest_lane(Floats x) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE float sum_of_lanes(Floats x) {
  __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

INLINE __m256i every_fourth_row(const char *rows, int stride) {
  return _mm256_loadu2_m128i((const __m128i *)(rows + 4 * stride), (const __m128i *)rows);
}

INLINE void transpose(Integers out[4], const char *rows, int stride) {
  __m256i a = every_fourth_row(rows, stride);
  __m256i b = every_fourth_row(rows + stride, stride);
  __m256i c = every_fourth_row(rows + 2 * stride, stride);
  __m256i d = every_fourth_row(rows + 3 * stride, stride);
  __m256i low_ab = _mm256_unpacklo_epi32(a, b);
  __m256i low_cd = _mm256_unpacklo_epi32(c, d);
  __m256i high_ab = _mm256_unpackhi_epi32(a, b);
  __m256i high_cd = _mm256_unpackhi_epi32(c, d);
  out[0] = (Integers)_mm256_unpacklo_epi64(low_ab, low_cd);
  out[1] = (Integers)_mm256_unpackhi_epi64(low_ab, low_cd);
  out[2] = (Integers)_mm256_unpacklo_epi64(high_ab, high_cd);
  out[3] = (Integers)_mm256_unpackhi_epi64(high_ab, high_cd);
}

INLINE Quad pack_keys(Integers words) {
  __m256i bytes = (__m256i)words;
  return (Quad){_mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8), _mm256_srai_epi16(bytes, 8)};
}

INLINE __m256i pair_rows(const int8_t *first, const int8_t *second) {
  __m128i a = _mm_loadl_epi64((const __m128i *)first);
  __m128i b = _mm_loadl_epi64((const __m128i *)second);
  return _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b));
}

INLINE Quad pack_values(const int8_t *rows, int stride) {
  return (Quad){pair_rows(rows, rows + 2 * stride), pair_rows(rows + stride, rows + 3 * stride)};
}

INLINE void encode(int16_t *out, Floats x) {
  __m256i words = _mm256_shuffle_epi32(_mm256_cvtps_epi32(x), _MM_SHUFFLE(3, 1, 2, 0));
  __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si128((__m128i *)out, halves);
}

INLINE Sum add_quad(Sum sum, Quad quad, const int16_t *left) {
  const Word *pairs = (const Word *)left;
  __m256i even = _mm256_madd_epi16(quad.even, _mm256_set1_epi32(pairs[0]));
  __m256i odd = _mm256_madd_epi16(quad.odd, _mm256_set1_epi32(pairs[1]));
  return (Sum)_mm256_add_epi32((__m256i)sum, _mm256_add_epi32(even, odd));
}

INLINE Floats total(Sum sum) { return _mm256_cvtepi32_ps((__m256i)sum); }

INLINE Words widen_bytes(const char *bytes) {
  return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)bytes));
}

INLINE Integers add_products(Integers sum, Words a, Words b) {
  return (Integers)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
}

#include "tile_vector.h"
#include "product_vector.h"

const InstructionSet AVX2 = {"avx2", HAS_AVX2, FUNCTIONS};
#endif
