package org.everlite.core;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;

/** The functions of bridge.c. Every buffer is direct. */
final class Native {
  private static final int ALIGNMENT = 64; // LiteRT refuses host memory on any lesser boundary
  private static final int OVERREAD = 128; // XNNPACK's kernels may read this far past the end of a tensor
  private static boolean opened;

  private Native() {}

  static synchronized void load() {
    if (opened) return;
    System.loadLibrary("everlite");
    String missing = open(text("liblitert-lm.so"));
    if (missing != null) throw new EverliteException("LiteRT cannot start: " + missing + " is missing");
    opened = true;
  }

  /** From one tensor of this size to the next, in the same memory. */
  static long stride(long bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  }

  /** Zeros that LiteRT can use in place. */
  static ByteBuffer allocate(long bytes) {
    if (bytes > Integer.MAX_VALUE - ALIGNMENT - OVERREAD) throw new OutOfMemoryError();
    ByteBuffer memory = ByteBuffer.allocateDirect((int) bytes + ALIGNMENT + OVERREAD);
    memory.position((int) (-address(memory) & (ALIGNMENT - 1)));
    return memory.slice().order(ByteOrder.nativeOrder());
  }

  /** With a zero after it. */
  static ByteBuffer copy(byte[] bytes) {
    return ByteBuffer.allocateDirect(bytes.length + 1).put(bytes);
  }

  static ByteBuffer text(String text) {
    return copy(text.getBytes(StandardCharsets.UTF_8));
  }

  /** Returns what is missing, or null. */
  private static native String open(ByteBuffer library);

  static native long address(ByteBuffer buffer);

  /** The fastest that this processor has, of those that the kernels are written for. */
  static native String instructionSet();

  /**
   * Fills five handles for {@link #destroy}, also when it fails. The settings and {@code step} must outlive them.
   * With a null {@code step}, the kernels are left out.
   */
  static native int compile(
      ByteBuffer path, ByteBuffer cpuSettings, ByteBuffer runtimeSettings, ByteBuffer step, int threads,
      long[] handles);

  static native boolean hasGpuAccelerator();

  /** The address of a private copy of a file, which LiteRT may write. Zero on failure. */
  static native long map(ByteBuffer path, long bytes);

  static native void unmap(long address, long bytes);

  /** As {@link #compile}. The mapped {@code file} and all three buffers must outlive the handles. */
  static native int compileForGpu(
      long file, long bytes, ByteBuffer magicNumbers, ByteBuffer gpuSettings, ByteBuffer runtimeSettings,
      long[] handles);

  static native void destroy(long[] handles);

  /** Null past the last. */
  static native String signatureName(long model, int signature);

  /** Null past the last. */
  static native String tensorName(long model, int signature, boolean output, int at);

  /** The declared element type, then the sizes. */
  static native int[] tensorForm(long model, int signature, boolean output, int at);

  /** Zero on failure. */
  static native long createTensor(ByteBuffer memory, int bytes, int element, int[] shape);

  /** In whatever memory the accelerator wants for that tensor of a signature. Zero on failure. */
  static native long createGpuTensor(long[] handles, int signature, boolean output, int at);

  /** A tensor's elements, on the host until {@link #unlock}. Null on failure. */
  static native ByteBuffer lock(long tensor, boolean toWrite, long bytes);

  static native int unlock(long tensor);

  static native void destroyTensor(long tensor);

  /** {@code tensors} holds the inputs' handles, then the outputs'. */
  static native int run(long compiled, int signature, ByteBuffer tensors, int inputs, int outputs);

  /** Brings the matrices of a {@link RecurrentTable} to the end of its logs. False if memory ran out. */
  static native boolean fold(ByteBuffer recurrence);

  static native long createTokenizer(ByteBuffer json, int bytes);

  static native void destroyTokenizer(long tokenizer);

  static native int[] encode(long tokenizer, ByteBuffer text, int bytes);

  static native byte[] decode(long tokenizer, int[] ids, boolean skipSpecial);
}
