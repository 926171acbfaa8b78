package org.everlite.core;

import java.util.List;
import java.util.Map;

/** The KV cache of the layers that share a window, with their mask and the tensor for their new rows. */
final class KVGroup {
  private static final float SMALLEST_SCALE = 1e-30f;

  private final Ring ring;
  private final int heads, size, layers;
  private final Angles[] angles; // by layer; null for one without rotary
  private final Tensor[] values, scales; // the keys of all layers, then their values; no scales in float32
  private final Tensor mask, newRows;
  private final float[][] sinkKeys; // by layer, [keep, heads, size], as the graph returned them
  private final float[] row;
  private final byte[] rounded;
  private int slots, rows, sinkShift;

  /** Adds its tensors to {@code named}, which owns them. */
  KVGroup(Manifest m, int index, List<Integer> members, Ring ring, Angles[] all, Map<String, Tensor> named) {
    this.ring = ring;
    heads = m.heads;
    size = m.headSize;
    layers = members.size();
    angles = new Angles[layers];
    values = new Tensor[2 * layers];
    scales = new Tensor[m.int8Cache ? 2 * layers : 0];
    long most = ring.capacity(Integer.MAX_VALUE);
    for (int at = 0; at < values.length; at++) {
      int layer = members.get(at % layers);
      String kind = at < layers ? "k_" : "v_";
      if (m.layerRotaries[layer] != Manifest.NONE) angles[at % layers] = all[m.layerRotaries[layer]];
      values[at] = new Tensor(m.int8Cache ? Tensor.Type.INT8 : Tensor.Type.FLOAT32, most * heads * size, 0, 2);
      named.put(kind + layer, values[at]);
      if (m.int8Cache) named.put(kind + "scale_" + layer, scales[at] = new Tensor(Tensor.Type.FLOAT32, most * heads, 0, 3));
    }
    named.put("mask_" + index, mask = new Tensor(Tensor.Type.FLOAT32, Executor.CHUNK * (most + Executor.CHUNK), 0, 2, 3));
    newRows = new Tensor(Tensor.Type.FLOAT32, (long) Executor.CHUNK * values.length * heads * size, 0);
    named.put("new_kv_" + index, newRows);
    sinkKeys = new float[layers][ring.keep * heads * size];
    row = new float[values.length * heads * size];
    rounded = new byte[size];
    grow(0);
  }

  /** Spreads the heads apart, the last first. What is left between them is stale but finite, and masked. */
  private void grow(int length) {
    int wanted = ring.capacity(length);
    if (wanted <= slots) return;
    for (Tensor tensor : values) {
      for (int head = heads - 1; head > 0; head--) tensor.move(head * slots * size, head * wanted * size, slots * size);
      tensor.reshape(1, heads, wanted, size);
    }
    for (Tensor tensor : scales) {
      for (int head = heads - 1; head > 0; head--) tensor.move(head * slots, head * wanted, slots);
      tensor.reshape(1, heads, 1, wanted);
    }
    slots = wanted;
    rows = 0;
  }

  /** Readies a step of {@code count} rows after {@code length} tokens. */
  void prepare(int count, int length, int dropped) {
    if (count != rows) {
      mask.reshape(1, 1, count, slots + count);
      newRows.reshape(count, values.length, heads, size);
      rows = count;
    }
    ring.fillMask(mask.floats, slots, count, length, dropped);
    if (dropped == sinkShift) return;
    for (int layer = 0; layer < layers; layer++) { // from the originals, so errors never add up
      float[] keys = sinkKeys[layer].clone();
      if (angles[layer] != null) angles[layer].advance(keys, size, dropped);
      for (int token = 0; token < ring.keep; token++) write(layer, token, keys, token * heads * size);
    }
    sinkShift = dropped;
  }

  /** Stores the rows of the step that has just run. */
  void commit(int length, int count) {
    grow(length + count);
    int part = heads * size;
    newRows.floats.position(0);
    for (int token = length; token < length + count; token++) {
      newRows.floats.get(row);
      for (int at = 0; at < values.length; at++) {
        if (token < ring.keep && at < layers) System.arraycopy(row, at * part, sinkKeys[at], token * part, part);
        write(at, ring.slot(token), row, at * part);
      }
    }
  }

  /** source: [heads, size] from {@code start} on. */
  private void write(int tensor, int slot, float[] source, int start) {
    for (int head = 0; head < heads; head++, start += size) {
      int at = head * slots + slot;
      if (scales.length == 0) {
        values[tensor].floats.position(at * size);
        values[tensor].floats.put(source, start, size);
        continue;
      }
      float largest = 0;
      for (int i = 0; i < size; i++) largest = Math.max(largest, Math.abs(source[start + i]));
      float scale = largest + SMALLEST_SCALE, factor = 127 / scale;
      for (int i = 0; i < size; i++) rounded[i] = (byte) Math.rint(source[start + i] * factor);
      scales[tensor].floats.put(at, scale);
      values[tensor].bytes.position(at * size);
      values[tensor].bytes.put(rounded);
    }
  }
}
