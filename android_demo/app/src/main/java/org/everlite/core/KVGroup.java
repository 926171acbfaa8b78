package org.everlite.core;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/** The KV cache of the layers of one {@link KVSpec}, with their mask and the tensor for their new rows. */
final class KVGroup {
  private static final float SMALLEST_SCALE = 1e-30f;

  final Ring ring;
  final int heads, size, layers;
  final Tensor.Stack values; // [heads, slots, size]: the keys of all layers, then their values
  final Tensor.Stack scales; // [heads, slots]; null in float32
  final Tensor mask; // for the kernels, only between the step's own rows
  final Tensor newRows;
  private final boolean fused;
  private final List<Integer> members;
  private final Angles[] angles; // by layer; null for one without rotary
  private final float[][] sinkKeys; // by layer, [keep, heads, size], as the graph returned them
  private final float[] row;
  private final byte[] rounded;
  private final List<SavedSlot> overwritten = new ArrayList<>(); // since the snapshot
  private int slots, rows, sinkShift;
  private int snapshotLength;

  /** If {@code fused}, our kernels read it, and the graph does not. */
  KVGroup(Manifest manifest, KVSpec spec, Rule rule, Angles[] all, boolean fused) {
    ring = new Ring(rule, spec.window);
    this.fused = fused;
    members = spec.layers;
    heads = spec.heads;
    size = spec.headSize;
    layers = members.size();
    angles = spec.anglesByLayer(manifest, all);
    long most = ring.capacity(Integer.MAX_VALUE);
    Tensor.Type type = manifest.int8Cache ? Tensor.Type.INT8 : Tensor.Type.FLOAT32;
    values = new Tensor.Stack(2 * layers, type, most * heads * size, 0, 2);
    scales = manifest.int8Cache ? new Tensor.Stack(2 * layers, Tensor.Type.FLOAT32, most * heads, 0, 3) : null;
    long maskedSlots = fused ? 0 : most;
    mask = new Tensor(Tensor.Type.FLOAT32, CpuBackend.CHUNK * (maskedSlots + CpuBackend.CHUNK), 0, 2, 3);
    newRows = new Tensor(Tensor.Type.FLOAT32, 2L * CpuBackend.CHUNK * layers * heads * size, 0);
    sinkKeys = new float[layers][ring.keep * heads * size];
    row = new float[2 * layers * heads * size];
    rounded = new byte[size];
    if (fused) slots = (int) most; // spare slots cost the kernels no time
    else grow(0);
  }

  /** Adds its tensors to {@code named}, which then owns them, under the names of the built-in signatures. */
  void addTo(Map<String, Tensor> named, int index) {
    for (int at = 0; at < 2 * layers; at++) {
      String kind = at < layers ? "k_" : "v_";
      int layer = members.get(at % layers);
      named.put(kind + layer, values.tensors[at]);
      if (scales != null) named.put(kind + "scale_" + layer, scales.tensors[at]);
    }
    named.put("mask_" + index, mask);
    named.put("new_kv_" + index, newRows);
  }

  int slots() {
    return slots;
  }

  /** Spreads the heads apart, the last first. What is left between them is stale but finite, and masked. */
  private void grow(int length) {
    int wanted = ring.capacity(length);
    if (wanted <= slots) return;
    for (Tensor tensor : values.tensors) {
      for (int head = heads - 1; head > 0; head--) tensor.move(head * slots * size, head * wanted * size, slots * size);
      tensor.reshape(1, heads, wanted, size);
    }
    if (scales != null) {
      for (Tensor tensor : scales.tensors) {
        for (int head = heads - 1; head > 0; head--) tensor.move(head * slots, head * wanted, slots);
        tensor.reshape(1, heads, 1, wanted);
      }
    }
    slots = wanted;
    rows = 0;
  }

  /** Readies a step of {@code count} rows after {@code length} tokens. */
  void prepare(int count, int length, int dropped) {
    if (fused) {
      ring.fillOwnMask(mask.floats, 0, count);
    } else {
      if (count != rows) {
        mask.reshape(1, 1, count, slots + count);
        newRows.reshape(count, 2 * layers, heads, size);
        rows = count;
      }
      ring.fillMask(mask.floats, slots, count, length, dropped);
    }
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
      if (ring.displacesOneOf(token, snapshotLength)) overwritten.add(new SavedSlot(this, ring.slot(token)));
      newRows.floats.get(row);
      for (int at = 0; at < 2 * layers; at++) {
        if (token < ring.keep && at < layers) System.arraycopy(row, at * part, sinkKeys[at], token * part, part);
        write(at, ring.slot(token), row, at * part);
      }
    }
  }

  /** It copies nothing yet: a slot of the first {@code length} tokens is saved only when it is overwritten. */
  void takeSnapshot(int length) {
    overwritten.clear();
    snapshotLength = length;
  }

  /** The attention sinks are turned back by the next step. */
  void restoreSnapshot() {
    for (SavedSlot slot : overwritten) slot.restore();
    overwritten.clear();
  }

  /** source: [heads, size] from {@code start} on. */
  private void write(int tensor, int slot, float[] source, int start) {
    Tensor target = values.tensors[tensor];
    for (int head = 0; head < heads; head++, start += size) {
      int at = head * slots + slot;
      if (scales == null) {
        target.floats.position(at * size);
        target.floats.put(source, start, size);
        continue;
      }
      float largest = 0;
      for (int i = 0; i < size; i++) largest = Math.max(largest, Math.abs(source[start + i]));
      float scale = largest + SMALLEST_SCALE, factor = 127 / scale;
      for (int i = 0; i < size; i++) rounded[i] = (byte) Math.rint(source[start + i] * factor);
      scales.tensors[tensor].floats.put(at, scale);
      target.bytes.position(at * size);
      target.bytes.put(rounded);
    }
  }
}
