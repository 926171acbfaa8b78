// tiled_linear.c on AMX. A tile is 16 rows of 64 bytes, and four tiles of sums cover 32 rows and 32 outputs.

#include "tiled.h"

#if defined(__x86_64__) && defined(__linux__) && __STDC_HOSTED__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define INLINE TARGET __attribute__((always_inline)) static inline
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

// In assembly, since GCC's intrinsics do not tell it what memory they touch.
#define LOAD_TILE(tile, from) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"(64L) : "memory")
#define STORE_TILE(tile, to) __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"(128L) : "memory")
#define ZERO_TILE(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define ADD_PRODUCT(sums, left, right) __asm__ volatile("tdpbssd %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ::)

enum { LANES = 16, TILE_BYTES = LANES * TILE_CHANNELS };

// Linux saves the tiles' registers only for a process that has asked.
static int request_tiles(void) {
  enum { AMX_TILE_AND_INT8 = 3 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & AMX_TILE_AND_INT8) != AMX_TILE_AND_INT8) return 0;
  return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

int uses_amx(const InstructionSet *set) {
  static int granted = -1;  // not asked yet
  if (set != &AVX512) return 0;
  if (__atomic_load_n(&granted, __ATOMIC_SEQ_CST) < 0) __atomic_store_n(&granted, request_tiles(), __ATOMIC_SEQ_CST);
  return __atomic_load_n(&granted, __ATOMIC_SEQ_CST);
}

static void configure_tiles(void) {
  static const struct {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } SHAPES = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" ::"m"(SHAPES));
}

INLINE __m512 splat(float x) { return _mm512_set1_ps(x); }
INLINE __m512 load(const float *from) { return _mm512_loadu_ps(from); }

// x / (1 + 2^(x * (a + b * x^2))), within 1e-4 of x.
INLINE __m512 gated(__m512 x, float a, float b) {
  __m512 power = _mm512_min_ps(x * _mm512_fmadd_ps(x * x, splat(b), splat(a)), splat(100));
  __m512 fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  __m512 series = _mm512_fmadd_ps(fraction, splat(0.0780245f), splat(0.2260672f));
  series = _mm512_fmadd_ps(series, fraction, splat(0.6958335f));
  series = _mm512_fmadd_ps(series, fraction, splat(0.9999252f));
  return x * _mm512_rcp14_ps(_mm512_scalef_ps(series, _mm512_max_ps(power, splat(-100))) + 1);
}

INLINE Moments moments_of(const float *row, int64_t size, float epsilon) {
  if (epsilon < 0) return (Moments){0, 1};
  __m512 sums = splat(0);
  for (int64_t at = 0; at < size; at += 2 * LANES) sums += load(row + at) + load(row + at + LANES);
  float mean = _mm512_reduce_add_ps(sums) / size;
  __m512 squares = splat(0);
  for (int64_t at = 0; at < size; at += 2 * LANES) {
    __m512 first = load(row + at) - mean;
    __m512 second = load(row + at + LANES) - mean;
    squares += _mm512_fmadd_ps(first, first, second * second);
  }
  return (Moments){mean, 1 / sqrtf(_mm512_reduce_add_ps(squares) / size + epsilon)};
}

// Each lane meets its partner. Those in `seconds` take the difference.
INLINE __m512 butterfly(__m512 x, __m512 partners, __mmask16 seconds) {
  return _mm512_fmadd_ps(x, _mm512_mask_blend_ps(seconds, splat(1), splat(-1)), partners);
}

INLINE __m512 mix_lanes(__m512 x) {
  x = butterfly(x, _mm512_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1)), 0xaaaa);
  x = butterfly(x, _mm512_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2)), 0xcccc);
  x = butterfly(x, _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(2, 3, 0, 1)), 0xf0f0);
  return butterfly(x, _mm512_shuffle_f32x4(x, x, _MM_SHUFFLE(1, 0, 3, 2)), 0xff00);
}

// Into `task->row`.
INLINE void transform(const TiledTask *task, const float *x) {
  TiledSettings settings = task->settings;
  int64_t size = task->weights.channels;
  const float *gains = task->gains;
  float *row = task->row;
  if (settings.gate[0] || settings.gate[1]) {
    for (int64_t at = 0; at < size; at += LANES) {
      _mm512_store_ps(row + at, gated(load(x + at), -LOG2_E * settings.gate[0], -LOG2_E * settings.gate[1]));
    }
    x = row;
  }
  Moments moments = moments_of(x, size, settings.epsilon);
  for (int64_t at = 0; at < size; at += LANES) {
    __m512 scaled = (load(x + at) - moments.mean) * moments.factor * load(gains + at);
    _mm512_store_ps(row + at, settings.block > 1 ? mix_lanes(scaled) : scaled);
  }
  for (int64_t half = LANES; half < settings.block; half *= 2) {
    for (int64_t at = 0; at < size; at = (at + LANES + half) & ~half) {
      __m512 first = load(row + at);
      __m512 second = load(row + at + half);
      _mm512_store_ps(row + at, first + second);
      _mm512_store_ps(row + at + half, first - second);
    }
  }
}

// Each TILE_CHANNELS of the row go to the next tile. Returns the step.
INLINE float round_row(int8_t *out, const float *row, int64_t size) {
  __m512 peaks = splat(1e-30f);
  for (int64_t at = 0; at < size; at += TILE_CHANNELS) {
    __m512 own = splat(0);
    EACH(part, 4) own = _mm512_max_ps(own, _mm512_abs_ps(load(row + at + part * LANES)));
    peaks = _mm512_max_ps(peaks, own);
  }
  float peak = _mm512_reduce_max_ps(peaks);
  __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);  // undoes that of packing
  for (int64_t at = 0; at < size; at += TILE_CHANNELS) {
    __m512i words[4];
    EACH(part, 4) words[part] = _mm512_cvtps_epi32(load(row + at + part * LANES) * (127 / peak));
    __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(words[0], words[1]), _mm512_packs_epi32(words[2], words[3]));
    _mm512_store_si512(out + at * LANES, _mm512_permutexvar_epi32(order, bytes));
  }
  return peak / 127;
}

// A tile of weights has a row for each four channels, and in it four bytes for each output.
INLINE void transpose_tile(int8_t *out, const char *weights, int64_t stride) {
  __m512i a[LANES];
  __m512i b[LANES];
  EACH(row, LANES) a[row] = _mm512_loadu_si512(weights + row * stride);
  EACH(pair, 8) {
    b[2 * pair] = _mm512_unpacklo_epi32(a[2 * pair], a[2 * pair + 1]);
    b[2 * pair + 1] = _mm512_unpackhi_epi32(a[2 * pair], a[2 * pair + 1]);
  }
  EACH(quad, 4) EACH(side, 2) {
    a[4 * quad + 2 * side] = _mm512_unpacklo_epi64(b[4 * quad + side], b[4 * quad + 2 + side]);
    a[4 * quad + 2 * side + 1] = _mm512_unpackhi_epi64(b[4 * quad + side], b[4 * quad + 2 + side]);
  }
  EACH(half, 2) EACH(word, 4) {
    b[8 * half + word] = _mm512_shuffle_i32x4(a[8 * half + word], a[8 * half + 4 + word], 0x88);
    b[8 * half + 4 + word] = _mm512_shuffle_i32x4(a[8 * half + word], a[8 * half + 4 + word], 0xdd);
  }
  EACH(word, 8) {
    _mm512_store_si512(out + word * TILE_CHANNELS, _mm512_shuffle_i32x4(b[word], b[8 + word], 0x88));
    _mm512_store_si512(out + (8 + word) * TILE_CHANNELS, _mm512_shuffle_i32x4(b[word], b[8 + word], 0xdd));
  }
}

// Both sides are [2, channels / TILE_CHANNELS] tiles. Returns where the prefetching has come to.
INLINE const char *multiply(int32_t sums[TILE_ROWS][TILE_OUTPUTS], const int8_t *left, const int8_t *right,
                            int64_t channels, const char *ahead, int64_t lines) {
  int64_t half = LANES * channels;
  ZERO_TILE(0);
  ZERO_TILE(1);
  ZERO_TILE(2);
  ZERO_TILE(3);
  for (int64_t at = 0; at < half; at += TILE_BYTES) {
    LOAD_TILE(4, left + at);
    LOAD_TILE(6, right + at);
    ADD_PRODUCT(0, 4, 6);
    LOAD_TILE(7, right + half + at);
    ADD_PRODUCT(1, 4, 7);
    LOAD_TILE(5, left + half + at);
    ADD_PRODUCT(2, 5, 6);
    ADD_PRODUCT(3, 5, 7);
    for (int64_t line = 0; line < lines; line++) __builtin_prefetch(ahead + line * ALIGNMENT, 0, 2);
    ahead += lines * ALIGNMENT;
  }
  STORE_TILE(0, &sums[0][0]);
  STORE_TILE(1, &sums[0][LANES]);
  STORE_TILE(2, &sums[LANES][0]);
  STORE_TILE(3, &sums[LANES][LANES]);
  return ahead;
}

INLINE void write_outputs(const TiledTask *task, int32_t sums[TILE_ROWS][TILE_OUTPUTS], int64_t first_row,
                          int64_t first) {
  int64_t width = task->weights.outputs;
  __m512 scales[2];
  __m512 bias[2];
  __m512 gains[2];
  EACH(half, 2) {
    scales[half] = load(task->weights.scales + first + half * LANES);
    bias[half] = load(task->bias + first + half * LANES);
    gains[half] = task->residual ? load(task->residual_gains + first + half * LANES) : splat(0);
  }
  for (int64_t row = first_row; row < least(first_row + TILE_ROWS, task->rows); row++) {
    EACH(half, 2) {
      int64_t at = row * width + first + half * LANES;
      __m512 sum = _mm512_cvtepi32_ps(_mm512_load_si512(&sums[row - first_row][half * LANES]));
      __m512 result = _mm512_fmadd_ps(sum * task->steps[row], scales[half], bias[half]);
      if (task->residual) {
        __m512 normalised = (load(task->residual + at) - task->moments[row].mean) * task->moments[row].factor;
        result = _mm512_fmadd_ps(normalised, gains[half], result);
      }
      _mm512_storeu_ps(task->out + at, result);
    }
  }
}

TARGET void run_on_amx(const TiledTask *given) {
  TiledTask task = *given;  // so that no store can change it
  int64_t channels = task.weights.channels;
  int64_t width = task.weights.outputs;
  for (int64_t row = 0; row < task.rows; row++) {
    int8_t *rounded = task.rounded + row / LANES * LANES * channels + row % LANES * TILE_CHANNELS;
    transform(&task, task.x + row * channels);
    task.steps[row] = round_row(rounded, task.row, channels);
    if (!task.residual) continue;
    task.moments[row] = moments_of(task.residual + row * width, width, task.settings.residual_epsilon);
  }

  // The blocks of rows share the prefetching of the next panel. Sums of rows past the last are never read.
  int64_t lines = divide_up(TILE_OUTPUTS, divide_up(task.rows, TILE_ROWS));
  _Alignas(ALIGNMENT) int32_t sums[TILE_ROWS][TILE_OUTPUTS];
  configure_tiles();
  for (int64_t first = task.first_output; first < task.end_output; first += TILE_OUTPUTS) {
    const char *weights = task.weights.bytes + first * channels;
    for (int64_t start = 0; start < TILE_OUTPUTS * channels; start += LANES * channels) {
      for (int64_t at = 0; at < channels; at += TILE_CHANNELS) {
        transpose_tile(task.panel + start + at * LANES, weights + start + at, channels);
      }
    }
    const char *ahead = weights + TILE_OUTPUTS * channels;
    for (int64_t row = 0; row < task.rows; row += TILE_ROWS) {
      ahead = multiply(sums, task.rounded + row * channels, task.panel, channels, ahead, lines);
      write_outputs(&task, sums, row, first);
    }
  }
  __asm__ volatile("tilerelease");
}
#else
int uses_amx(const InstructionSet *set) { return 0; }
void run_on_amx(const TiledTask *task) {}
#endif
