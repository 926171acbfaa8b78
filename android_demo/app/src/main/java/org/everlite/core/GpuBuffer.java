package org.everlite.core;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** A tensor of 32-bit elements in the GPU's memory. Its {@link GpuGraph} owns it. */
final class GpuBuffer {
  final long handle;
  final int[] form; // what Native.tensorForm gives
  final int elements;
  private final String name;

  GpuBuffer(long handle, String name, int[] form) {
    this.handle = handle;
    this.name = name;
    this.form = form;
    int product = 1;
    for (int axis = 1; axis < form.length; axis++) product *= form[axis];
    elements = product;
  }

  static EverliteException tooLittleMemory() {
    return new EverliteException("The GPU has too little memory for this model.");
  }

  void upload(float[] values) {
    require(Tensor.Type.FLOAT32, values.length);
    lock(true).asFloatBuffer().put(values);
    unlock();
  }

  void upload(int[] values) {
    require(Tensor.Type.INT32, values.length);
    lock(true).asIntBuffer().put(values);
    unlock();
  }

  void fill(float value) {
    float[] values = new float[elements];
    Arrays.fill(values, value);
    upload(values);
  }

  /** Fills {@code target} with one of the tensor's {@code rows}. It waits for the runs so far. */
  void download(int row, int rows, float[] target) {
    require(Tensor.Type.FLOAT32, (long) rows * target.length);
    ByteBuffer memory = lock(false);
    memory.position(row * target.length * Tensor.Type.FLOAT32.bytes);
    memory.asFloatBuffer().get(target);
    unlock();
  }

  /** A failure to allocate may be only logged, and the buffer then ignored. This overwrites it. */
  void requireMemory() {
    fill(1);
    float[] values = new float[elements];
    download(0, 1, values);
    for (float value : values) {
      if (value != 1) throw tooLittleMemory();
    }
  }

  private void require(Tensor.Type type, long count) {
    if (form[0] != type.code || count != elements) throw Graph.disagreement(name);
  }

  private ByteBuffer lock(boolean toWrite) {
    ByteBuffer memory = Native.lock(handle, toWrite, 4L * elements);
    if (memory == null) throw new EverliteException("LiteRT cannot reach the GPU's memory.");
    return memory.order(ByteOrder.nativeOrder());
  }

  private void unlock() {
    if (Native.unlock(handle) != 0) throw new EverliteException("LiteRT cannot reach the GPU's memory.");
  }
}
