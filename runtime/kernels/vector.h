// The types that the vector versions share. Define LANES and TARGET first.

#include "head.h"
#include "row.h"

#define INLINE TARGET __attribute__((always_inline)) static inline

// None of them needs alignment, and each may alias anything.
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t UnsignedWords __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Word __attribute__((aligned(2), may_alias));

INLINE Floats splat(float x) { return x - (Floats){0}; }
