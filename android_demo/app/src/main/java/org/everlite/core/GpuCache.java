package org.everlite.core;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** The KV cache of one {@link KVSpec} on the GPU. A step writes its rows there first, and then attends to the slots. */
final class GpuCache {
  private static final float MASK_VALUE = -30000; // float16 can hold it, with any score added
  private static final int TRANSFER_ROWS = GpuGraphs.TRANSFER_ROWS;

  private final String name;
  private final KVSpec spec;
  private final Ring ring;
  private final int slots;
  private final Angles[] angles; // by layer; null for one without rotary
  private final GpuGraph.Signature reader;
  private final GpuGraph.Signature writer;
  private final ResidentTensors tensors;
  private final List<float[]> sinks = new ArrayList<>(); // as the graph wrote them, read when they first have to turn
  private int sinkShift; // how far those in the slots are turned beyond that
  private int snapshotSinkShift;

  GpuCache(GpuGraph graph, Manifest manifest, int state, int slots, Rule rule, Angles[] all) {
    this.slots = slots;
    name = GpuGraphs.stateName(state);
    spec = manifest.kvStates.get(state);
    ring = ring(manifest, spec, rule);
    if (ring.slots() > slots) throw new IllegalArgumentException("the graph was compiled for a smaller context");
    angles = spec.anglesByLayer(manifest, all);
    reader = graph.signature(GpuGraphs.readName(state));
    writer = graph.signature(GpuGraphs.writeName(state));
    List<String> names = new ArrayList<>();
    for (int layer : spec.layers) {
      names.add(GpuGraphs.RESIDENT + "k_" + layer);
      names.add(GpuGraphs.RESIDENT + "v_" + layer);
    }
    tensors = new ResidentTensors(writer, names);
  }

  /** It has room for a step beyond a window, so that the last row overwrites nothing that the first one sees. */
  static Ring ring(Manifest manifest, KVSpec spec, Rule rule) {
    return new Ring(rule, spec.window, manifest.gpu.mostRows());
  }

  /** Gives a step of {@code rows} rows its inputs, for {@code count} tokens after the first {@code length}. */
  void prepare(GpuGraph.Signature step, int rows, int count, int length, int dropped) {
    if (length < ring.keep) sinks.clear();
    if (dropped != sinkShift) turnSinks(dropped);
    if (rows == 1) {
      step.put("k_corner_" + name, new int[] {0, 0, ring.slot(length), 0});
      step.put("v_corner_" + name, new int[] {0, 0, 0, ring.slot(length)});
    } else {
      step.put("places_" + name, places(rows, length, count));
    }
    step.put("mask_" + name, mask(rows, count, length, dropped));
    tensors.passThrough(step);
  }

  /** [slots, rows], with a one at the slot of each of {@code count} tokens from {@code first} on. */
  private float[] places(int rows, int first, int count) {
    float[] places = new float[slots * rows];
    for (int row = 0; row < count; row++) places[ring.slot(first + row) * rows + row] = 1;
    return places;
  }

  /** [rows, slots]. Padding sees what the first row does. */
  private float[] mask(int rows, int count, int length, int dropped) {
    float[] mask = new float[rows * slots];
    Arrays.fill(mask, MASK_VALUE);
    for (int row = 0; row < rows; row++) {
      int position = row < count ? length + row : length;
      int oldest = position + 1 - ring.window;
      for (int sink = 0; sink < Math.min(ring.keep, position + 1); sink++) {
        if (sink + dropped >= oldest) mask[row * slots + sink] = 0; // it stands just before the oldest survivor
      }
      for (int token = Math.max(ring.keep + dropped, oldest); token <= position; token++) {
        mask[row * slots + ring.slot(token)] = 0;
      }
    }
    return mask;
  }

  /** From the originals, so errors never add up. */
  private void turnSinks(int dropped) {
    int layerElements = spec.heads * TRANSFER_ROWS * spec.headSize;
    for (int first = 0; first < ring.keep; first += TRANSFER_ROWS) {
      float[] places = places(TRANSFER_ROWS, first, Math.min(TRANSFER_ROWS, ring.keep - first));
      int part = first / TRANSFER_ROWS;
      if (part == sinks.size()) sinks.add(read(places));
      float[] rows = sinks.get(part).clone();
      for (int layer = 0; layer < angles.length; layer++) {
        if (angles[layer] == null) continue;
        float[] keys = Arrays.copyOfRange(rows, layer * layerElements, (layer + 1) * layerElements);
        angles[layer].advance(keys, spec.headSize, dropped);
        System.arraycopy(keys, 0, rows, layer * layerElements, layerElements);
      }
      write(places, rows);
    }
    sinkShift = dropped;
  }

  /** [the layers' keys and then their values, heads, TRANSFER_ROWS, head size]. */
  private float[] read(float[] places) {
    reader.put("places_" + name, places);
    tensors.showTo(reader);
    reader.run();
    float[] rows = new float[2 * angles.length * spec.heads * TRANSFER_ROWS * spec.headSize];
    reader.output("rows", 0).download(0, 1, rows);
    return rows;
  }

  private void write(float[] places, float[] rows) {
    writer.put("places_" + name, places);
    writer.put("rows", rows);
    tensors.passThrough(writer);
    writer.run();
  }

  void takeSnapshot() {
    tensors.takeSnapshot();
    snapshotSinkShift = sinkShift;
  }

  void clearSnapshot() {
    tensors.clearSnapshot();
    snapshotSinkShift = 0;
  }

  void restoreSnapshot() {
    tensors.restoreSnapshot();
    sinkShift = snapshotSinkShift;
  }
}
