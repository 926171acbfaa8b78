package org.everlite.core;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.Arrays;

/** Memory that LiteRT reads or writes in place. It is allocated once, and may take any shape that fits. */
final class Tensor implements AutoCloseable {
  enum Type {
    FLOAT32(1, 4),
    INT32(2, 4),
    INT8(9, 1);

    final int code, bytes;

    Type(int code, int bytes) {
      this.code = code;
      this.bytes = bytes;
    }
  }

  /** Tensors of one capacity, at even distances in one block of memory. */
  static final class Stack {
    final Tensor[] tensors;
    final long stride; // bytes

    Stack(int count, Type type, long capacity, int... free) {
      tensors = new Tensor[count];
      stride = Native.stride(capacity * type.bytes);
      ByteBuffer memory = Native.allocate(count * stride);
      for (int at = 0; at < count; at++) {
        memory.position((int) (at * stride));
        tensors[at] = new Tensor(memory.slice().order(ByteOrder.nativeOrder()), type, capacity, free);
      }
    }
  }

  final Type type;
  final ByteBuffer bytes;
  final FloatBuffer floats;
  final long capacity; // elements
  private final int[] free;
  private int[] shape;
  private long handle;

  /** {@code free} are the axes that may differ from the graph's, in order. */
  Tensor(Type type, long capacity, int... free) {
    this(Native.allocate(capacity * type.bytes), type, capacity, free);
  }

  private Tensor(ByteBuffer bytes, Type type, long capacity, int[] free) {
    this.free = free;
    this.type = type;
    this.capacity = capacity;
    this.bytes = bytes;
    floats = bytes.asFloatBuffer();
  }

  void reshape(int... shape) {
    long size = 1;
    for (int side : shape) size *= side;
    if (size > capacity) throw new IllegalArgumentException("the shape does not fit the tensor");
    close();
    this.shape = shape;
    handle = Native.createTensor(bytes, (int) size * type.bytes, type.code, shape);
    if (handle == 0) throw new EverliteException("LiteRT refused a buffer.");
  }

  /** form: what {@link Native#tensorForm} gives. */
  boolean fits(int[] form) {
    if (form == null || form[0] != type.code || form.length != 1 + shape.length) return false;
    for (int axis = 0; axis < shape.length; axis++) {
      if (shape[axis] != form[1 + axis] && Arrays.binarySearch(free, axis) < 0) return false;
    }
    return true;
  }

  long handle() {
    return handle;
  }

  /** Moves {@code count} elements; the two ranges may overlap. */
  void move(int from, int to, int count) {
    byte[] moved = new byte[count * type.bytes];
    ByteBuffer view = bytes.duplicate();
    view.position(from * type.bytes);
    view.get(moved).position(to * type.bytes);
    view.put(moved);
  }

  @Override
  public void close() {
    if (handle != 0) Native.destroyTensor(handle);
    handle = 0;
  }
}
