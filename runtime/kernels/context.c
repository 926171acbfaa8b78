// Creates a context, with the instruction set that the host chose from those of the processor.

#include "context.h"

#include "system.h"

static const InstructionSet *const INSTRUCTION_SETS[] = {
#if defined(__x86_64__)
    &AVX512,
    &AVX2,
#elif defined(__aarch64__)
    &NEON_DOT,
    &NEON,
#endif
    &PLAIN,
};

const InstructionSet *available_set(int index) {
  int features = processor_features();
  for (size_t at = 0; at < sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS; at++) {
    const InstructionSet *set = INSTRUCTION_SETS[at];
    if (set->features & ~features) continue;
    if (index == 0) return set;
    index--;
  }
  return NULL;
}

int everlite_abi(void) { return EVERLITE_ABI; }

const char *everlite_instruction_set(int index) {
  const InstructionSet *set = available_set(index);
  return set ? set->name : NULL;
}

int everlite_prefers_own_products(void) { return processor_features() == HAS_AVX2; }

Context *everlite_create(Step *step, int instruction_set, int threads) {
  const InstructionSet *set = available_set(instruction_set);
  if (!set || threads < 1) return NULL;
  Context *context = calloc(1, sizeof *context);
  if (!context) return NULL;
  context->step = step;
  context->instructions = set;
  context->threads = threads;
  context->pool = pool_create(threads);
  if (context->pool) return context;
  free(context);
  return NULL;
}

void everlite_destroy(Context *context) {
  pool_destroy(context->pool);
  free(context->scratch.allocation);
  free(context);
}

char *reserve(Buffer *buffer, size_t bytes) {
  if (bytes > buffer->bytes) {
    free(buffer->allocation);
    buffer->bytes = 0;
    buffer->allocation = malloc(bytes + ALIGNMENT);
    if (!buffer->allocation) return NULL;
    buffer->bytes = bytes;
  }
  return (char *)round_up((int64_t)buffer->allocation, ALIGNMENT);
}
