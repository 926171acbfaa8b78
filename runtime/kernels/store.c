// Commits rows to an int8 cache.

#include "kernels.h"
#include "tile.h"

void everlite_store(const Store *store) {
  const Cache *cache = &store->cache;
  for (int64_t tensor = 0; tensor < store->shape[0]; tensor++) {
    int8_t *values = (int8_t *)cache->values + tensor * cache->values_stride;
    float *scales = (float *)(cache->scales + tensor * cache->scales_stride);
    for (int64_t head = 0; head < store->shape[1]; head++) {
      const char *rows = store->rows + tensor * store->strides[0] + head * store->strides[1];
      for (int64_t row = 0; row < store->shape[2]; row++) {
        int64_t slot = head * cache->slots + store->slot + row;
        const float *source = (const float *)(rows + row * store->strides[2]);
        scales[slot] = PLAIN.round_head(values + slot * store->shape[3], source, (int)store->shape[3]);
      }
    }
  }
}
