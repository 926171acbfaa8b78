// Native.java's calls, passed on to the C APIs of LiteRT and of Hugging Face's tokenizers.
//
// It is freestanding, as are the kernels that it is linked with, so plain clang builds it for Android with no NDK.

#include <jni.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels.h"

_Static_assert(EVERLITE_ABI == 1, "StepTable.java writes the structures of kernels.h");
_Static_assert(sizeof(Step) == 6 * 8 && sizeof(State) == 7 * 8 && sizeof(Sequence) == 19 * 8, "as in StepTable.java");
_Static_assert(sizeof(Recurrence) == 13 * 8 && sizeof(LogPart) == 10 * 8, "as in RecurrentTable.java");

void *dlopen(const char *name, int flags);
void *dlsym(void *library, const char *name);
int open(const char *path, int flags, ...);
int close(int descriptor);
void *mmap(void *address, size_t bytes, int protection, int flags, int descriptor, int64_t offset);
int munmap(void *address, size_t bytes);

typedef struct { int32_t element; uint32_t rank; int32_t dimensions[8]; uint32_t strides[8]; } TensorType;
typedef struct { int32_t tag, padding, type; int64_t value; } EnvironmentOption;
typedef struct { jint *ids; size_t count; } Encoded;

enum { NOW = 2, CPU = 1, OPTION_ACCELERATORS = 24, OPTION_LOG_SEVERITY = 25, ANY_INT = 2, LOG_ERRORS = 3 };
enum { GPU = 2, OPTION_MAGIC_NUMBERS = 16, ANY_POINTER = 9, LOCK_TO_READ = 0, LOCK_TO_WRITE = 1 };
enum { OPEN_TO_READ = 0, READ_AND_WRITE = 3, PRIVATE = 2 };  // Linux's O_RDONLY, PROT_ flags and MAP_PRIVATE
enum { RANK_BITS = 0x7f };
enum { FASTEST = 0, ALLOCATION_FAILURE = 2 };  // an instruction set, and a status of LiteRT's
enum { ENVIRONMENT, MODEL, OPTIONS, COMPILED, KERNELS, HANDLES };

#define SYMBOLS(X) \
  X(int, LiteRtCreateEnvironment, int, EnvironmentOption *, void **) \
  X(int, LiteRtCreateModelFromFile, void *, const char *, void **) \
  X(int, LiteRtCreateModelFromBuffer, void *, const void *, size_t, void **) \
  X(int, LiteRtCreateOptions, void **) \
  X(int, LiteRtSetOptionsHardwareAccelerators, void *, int) \
  X(int, LiteRtCreateOpaqueOptions, const char *, void *, void (*)(void *), void **) \
  X(int, LiteRtAddOpaqueOptions, void *, void *) \
  X(int, LiteRtAddCustomOpKernelOption, void *, const char *, int, const void *, void *) \
  X(int, LiteRtGetTensorBufferHostMemory, void *, void **) \
  X(int, LiteRtGetTensorBufferTensorType, void *, TensorType *) \
  X(int, LiteRtCreateCompiledModel, void *, void *, void *, void **) \
  X(int, LiteRtGetModelSignature, void *, size_t, void **) \
  X(int, LiteRtGetSignatureKey, void *, const char **) \
  X(int, LiteRtGetSignatureInputName, void *, size_t, const char **) \
  X(int, LiteRtGetSignatureOutputName, void *, size_t, const char **) \
  X(int, LiteRtGetSignatureInputTensorByIndex, void *, size_t, void **) \
  X(int, LiteRtGetSignatureOutputTensorByIndex, void *, size_t, void **) \
  X(int, LiteRtGetRankedTensorType, void *, TensorType *) \
  X(int, LiteRtCreateTensorBufferFromHostMemory, TensorType *, void *, size_t, void *, void **) \
  X(int, LiteRtGetCompiledModelInputBufferRequirements, void *, size_t, size_t, void **) \
  X(int, LiteRtGetCompiledModelOutputBufferRequirements, void *, size_t, size_t, void **) \
  X(int, LiteRtCreateManagedTensorBufferFromRequirements, void *, TensorType *, void *, void **) \
  X(int, LiteRtLockTensorBuffer, void *, void **, int) \
  X(int, LiteRtUnlockTensorBuffer, void *) \
  X(int, LiteRtRunCompiledModel, void *, size_t, size_t, jlong *, size_t, jlong *) \
  X(void, LiteRtDestroyTensorBuffer, void *) \
  X(void, LiteRtDestroyCompiledModel, void *) \
  X(void, LiteRtDestroyOptions, void *) \
  X(void, LiteRtDestroyModel, void *) \
  X(void, LiteRtDestroyEnvironment, void *) \
  X(void *, tokenizers_new_from_str, const void *, size_t) \
  X(void, tokenizers_encode, void *, const void *, size_t, int, Encoded *) \
  X(void, tokenizers_free_encode_results, Encoded *, size_t) \
  X(void, tokenizers_decode, void *, const jint *, size_t, int) \
  X(void, tokenizers_get_decode_str, void *, const jbyte **, size_t *) \
  X(void, tokenizers_free, void *)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
SYMBOLS(DECLARE)
static void **gpu_accelerator;  // where LiteRT keeps the one that is linked into it

#define NATIVE(result, name, ...) \
  JNIEXPORT result JNICALL Java_org_everlite_core_Native_##name(JNIEnv *env, jclass type, ##__VA_ARGS__)
#define JNI(function, ...) (*env)->function(env, __VA_ARGS__)
#define ADDRESS(buffer) JNI(GetDirectBufferAddress, buffer)

_Static_assert(sizeof(void *) == sizeof(jlong), "handles cross to Java as arrays of long");

NATIVE(jstring, open, jobject name) {
  void *library = dlopen(ADDRESS(name), NOW);
  if (!library) return JNI(NewStringUTF, "the library");
#define FIND(result, symbol, ...) \
  if (!(symbol = dlsym(library, #symbol))) return JNI(NewStringUTF, #symbol);
  SYMBOLS(FIND)
  gpu_accelerator = dlsym(library, "LiteRtStaticLinkedAcceleratorGpuDef");
  return NULL;
}

NATIVE(jboolean, hasGpuAccelerator) { return gpu_accelerator && *gpu_accelerator; }

NATIVE(jlong, address, jobject buffer) { return (jlong)ADDRESS(buffer); }

NATIVE(jstring, instructionSet) { return JNI(NewStringUTF, everlite_instruction_set(FASTEST)); }

static void keep_payload(void *payload) {}

static int add_settings(void *options, const char *key, void *toml) {
  void *opaque;
  int status = LiteRtCreateOpaqueOptions(key, toml, keep_payload, &opaque);
  return status ? status : LiteRtAddOpaqueOptions(options, opaque);
}

static int add_kernels(void **made, Step *step, int threads) {
  made[KERNELS] = everlite_create(step, FASTEST, threads);
  if (!made[KERNELS]) return ALLOCATION_FAILURE;
  return everlite_register(made[KERNELS], made[OPTIONS], LiteRtAddCustomOpKernelOption, LiteRtGetTensorBufferHostMemory,
                           LiteRtGetTensorBufferTensorType);
}

NATIVE(jint, compile, jobject path, jobject cpuSettings, jobject runtimeSettings, jobject step, jint threads,
       jlongArray handles) {
  EnvironmentOption choices[] = {{OPTION_ACCELERATORS, 0, ANY_INT, CPU}, {OPTION_LOG_SEVERITY, 0, ANY_INT, LOG_ERRORS}};
  void *made[HANDLES] = {0};
  int status = LiteRtCreateEnvironment(2, choices, &made[ENVIRONMENT]);
  if (!status) status = LiteRtCreateModelFromFile(made[ENVIRONMENT], ADDRESS(path), &made[MODEL]);
  if (!status) status = LiteRtCreateOptions(&made[OPTIONS]);
  if (!status) status = LiteRtSetOptionsHardwareAccelerators(made[OPTIONS], CPU);
  if (!status) status = add_settings(made[OPTIONS], "xnnpack", ADDRESS(cpuSettings));
  if (!status) status = add_settings(made[OPTIONS], "runtime_options_string", ADDRESS(runtimeSettings));
  if (!status && step) status = add_kernels(made, ADDRESS(step), threads);
  if (!status) status = LiteRtCreateCompiledModel(made[ENVIRONMENT], made[MODEL], made[OPTIONS], &made[COMPILED]);
  JNI(SetLongArrayRegion, handles, 0, HANDLES, (jlong *)made);
  return status;
}

// Private and writable, since LiteRT replaces placeholders in place. Java's own mappings end at 2 GiB.
NATIVE(jlong, map, jobject path, jlong bytes) {
  int descriptor = open(ADDRESS(path), OPEN_TO_READ);
  if (descriptor < 0) return 0;
  jlong address = (jlong)mmap(NULL, bytes, READ_AND_WRITE, PRIVATE, descriptor, 0);
  close(descriptor);
  return address == -1 ? 0 : address;
}

NATIVE(void, unmap, jlong address, jlong bytes) { munmap((void *)address, bytes); }

NATIVE(jint, compileForGpu, jlong file, jlong bytes, jobject magicNumbers, jobject gpuSettings, jobject runtimeSettings,
       jlongArray handles) {
  EnvironmentOption choices[] = {
      {OPTION_ACCELERATORS, 0, ANY_INT, CPU | GPU},
      {OPTION_LOG_SEVERITY, 0, ANY_INT, LOG_ERRORS},
      {OPTION_MAGIC_NUMBERS, 0, ANY_POINTER, (int64_t)ADDRESS(magicNumbers)},
  };
  void *made[HANDLES] = {0};
  int status = LiteRtCreateEnvironment(3, choices, &made[ENVIRONMENT]);
  if (!status) status = LiteRtCreateModelFromBuffer(made[ENVIRONMENT], (void *)file, bytes, &made[MODEL]);
  if (!status) status = LiteRtCreateOptions(&made[OPTIONS]);
  if (!status) status = LiteRtSetOptionsHardwareAccelerators(made[OPTIONS], GPU);
  if (!status) status = add_settings(made[OPTIONS], "gpu_options", ADDRESS(gpuSettings));
  if (!status) status = add_settings(made[OPTIONS], "runtime_options_string", ADDRESS(runtimeSettings));
  if (!status) status = LiteRtCreateCompiledModel(made[ENVIRONMENT], made[MODEL], made[OPTIONS], &made[COMPILED]);
  JNI(SetLongArrayRegion, handles, 0, HANDLES, (jlong *)made);
  return status;
}

NATIVE(void, destroy, jlongArray handles) {
  void *made[HANDLES];
  JNI(GetLongArrayRegion, handles, 0, HANDLES, (jlong *)made);
  if (made[COMPILED]) LiteRtDestroyCompiledModel(made[COMPILED]);
  if (made[OPTIONS]) LiteRtDestroyOptions(made[OPTIONS]);
  if (made[KERNELS]) everlite_destroy(made[KERNELS]);
  if (made[MODEL]) LiteRtDestroyModel(made[MODEL]);
  if (made[ENVIRONMENT]) LiteRtDestroyEnvironment(made[ENVIRONMENT]);
}

NATIVE(jstring, signatureName, jlong model, jint index) {
  void *signature;
  const char *name;
  if (LiteRtGetModelSignature((void *)model, index, &signature) || LiteRtGetSignatureKey(signature, &name)) return NULL;
  return JNI(NewStringUTF, name);
}

NATIVE(jstring, tensorName, jlong model, jint index, jboolean output, jint at) {
  void *signature;
  const char *name;
  if (LiteRtGetModelSignature((void *)model, index, &signature)) return NULL;
  if ((output ? LiteRtGetSignatureOutputName : LiteRtGetSignatureInputName)(signature, at, &name)) return NULL;
  return JNI(NewStringUTF, name);
}

static int declared_type(void *model, int index, int output, int at, TensorType *kind) {
  void *signature, *tensor;
  int status = LiteRtGetModelSignature(model, index, &signature);
  if (status) return status;
  if (output) status = LiteRtGetSignatureOutputTensorByIndex(signature, at, &tensor);
  else status = LiteRtGetSignatureInputTensorByIndex(signature, at, &tensor);
  return status ? status : LiteRtGetRankedTensorType(tensor, kind);
}

NATIVE(jintArray, tensorForm, jlong model, jint index, jboolean output, jint at) {
  TensorType kind;
  if (declared_type((void *)model, index, output, at, &kind)) return NULL;
  jintArray form = JNI(NewIntArray, 1 + (kind.rank & RANK_BITS));
  if (!form) return NULL;
  JNI(SetIntArrayRegion, form, 0, 1, &kind.element);
  JNI(SetIntArrayRegion, form, 1, kind.rank & RANK_BITS, kind.dimensions);
  return form;
}

NATIVE(jlong, createTensor, jobject memory, jint bytes, jint element, jintArray shape) {
  TensorType kind = {element, JNI(GetArrayLength, shape), {0}, {0}};
  JNI(GetIntArrayRegion, shape, 0, kind.rank, kind.dimensions);
  void *tensor;
  return LiteRtCreateTensorBufferFromHostMemory(&kind, ADDRESS(memory), bytes, NULL, &tensor) ? 0 : (jlong)tensor;
}

NATIVE(jlong, createGpuTensor, jlongArray handles, jint index, jboolean output, jint at) {
  void *made[HANDLES];
  JNI(GetLongArrayRegion, handles, 0, HANDLES, (jlong *)made);
  TensorType kind;
  if (declared_type(made[MODEL], index, output, at, &kind)) return 0;
  void *requirements;  // the compiled model owns them
  void *tensor;
  int status;
  if (output) status = LiteRtGetCompiledModelOutputBufferRequirements(made[COMPILED], index, at, &requirements);
  else status = LiteRtGetCompiledModelInputBufferRequirements(made[COMPILED], index, at, &requirements);
  if (status) return 0;
  status = LiteRtCreateManagedTensorBufferFromRequirements(made[ENVIRONMENT], &kind, requirements, &tensor);
  return status ? 0 : (jlong)tensor;
}

NATIVE(jobject, lock, jlong tensor, jboolean toWrite, jlong bytes) {
  void *memory;
  if (LiteRtLockTensorBuffer((void *)tensor, &memory, toWrite ? LOCK_TO_WRITE : LOCK_TO_READ)) return NULL;
  return JNI(NewDirectByteBuffer, memory, bytes);
}

NATIVE(jint, unlock, jlong tensor) { return LiteRtUnlockTensorBuffer((void *)tensor); }

NATIVE(void, destroyTensor, jlong tensor) { LiteRtDestroyTensorBuffer((void *)tensor); }

NATIVE(jint, run, jlong compiled, jint index, jobject tensors, jint inputs, jint outputs) {
  jlong *handles = ADDRESS(tensors);
  return LiteRtRunCompiledModel((void *)compiled, index, inputs, handles, outputs, handles + inputs);
}

NATIVE(jboolean, fold, jobject table) {
  const Recurrence *recurrence = ADDRESS(table);
  const Log *log = &recurrence->parts[0].log;
  return everlite_fold((float *)log->matrices, FASTEST, recurrence, log) == SUCCESS;
}

NATIVE(jlong, createTokenizer, jobject json, jint bytes) { return (jlong)tokenizers_new_from_str(ADDRESS(json), bytes); }

NATIVE(void, destroyTokenizer, jlong tokenizer) { tokenizers_free((void *)tokenizer); }

NATIVE(jintArray, encode, jlong tokenizer, jobject text, jint bytes) {
  Encoded encoded;
  tokenizers_encode((void *)tokenizer, ADDRESS(text), bytes, 0, &encoded);
  jintArray ids = JNI(NewIntArray, encoded.count);
  if (ids) JNI(SetIntArrayRegion, ids, 0, encoded.count, encoded.ids);
  tokenizers_free_encode_results(&encoded, 1);
  return ids;
}

NATIVE(jbyteArray, decode, jlong tokenizer, jintArray ids, jboolean skipSpecial) {
  jint *values = JNI(GetIntArrayElements, ids, NULL);
  if (!values) return NULL;
  tokenizers_decode((void *)tokenizer, values, JNI(GetArrayLength, ids), skipSpecial);
  JNI(ReleaseIntArrayElements, ids, values, JNI_ABORT);
  const jbyte *text;
  size_t bytes;
  tokenizers_get_decode_str((void *)tokenizer, &text, &bytes);
  jbyteArray result = JNI(NewByteArray, bytes);
  if (result) JNI(SetByteArrayRegion, result, 0, bytes, text);
  return result;
}
