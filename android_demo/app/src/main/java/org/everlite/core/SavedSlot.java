package org.everlite.core;

/** A copy of one slot of a KV cache, in all its layers. It stays good when the cache grows. */
final class SavedSlot {
  private final KVGroup group;
  private final int slot;
  private final byte[] values; // [2 * layers, heads, head size]
  private final byte[] scales; // [2 * layers, heads]; null in float32

  SavedSlot(KVGroup group, int slot) {
    this.group = group;
    this.slot = slot;
    values = read(group.values, group.size);
    scales = group.scales == null ? null : read(group.scales, 1);
  }

  void restore() {
    write(group.values, group.size, values);
    if (scales != null) write(group.scales, 1, scales);
  }

  /** stack: [heads, slots, size] for each tensor. */
  private byte[] read(Tensor.Stack stack, int size) {
    int bytes = size * stack.tensors[0].type.bytes;
    byte[] copy = new byte[stack.tensors.length * group.heads * bytes];
    int at = 0;
    for (Tensor tensor : stack.tensors) {
      for (int head = 0; head < group.heads; head++) {
        tensor.bytes.position((head * group.slots() + slot) * bytes);
        tensor.bytes.get(copy, at, bytes);
        at += bytes;
      }
    }
    return copy;
  }

  private void write(Tensor.Stack stack, int size, byte[] copy) {
    int bytes = size * stack.tensors[0].type.bytes;
    int at = 0;
    for (Tensor tensor : stack.tensors) {
      for (int head = 0; head < group.heads; head++) {
        tensor.bytes.position((head * group.slots() + slot) * bytes);
        tensor.bytes.put(copy, at, bytes);
        at += bytes;
      }
    }
  }
}
