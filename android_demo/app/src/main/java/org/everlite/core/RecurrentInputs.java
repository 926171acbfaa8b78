package org.everlite.core;

import java.nio.FloatBuffer;
import java.util.Map;

/** What the signatures of built-in operators take for recurrent layers. docs/bundles.md describes each tensor. */
final class RecurrentInputs {
  private static final int HALVINGS = Integer.numberOfTrailingZeros(Recurrence.MOST_PORTABLE_ROWS);

  private final RecurrentState state;
  private final Recurrence shape;
  private final Tensor[] earlier;
  private final Tensor[] back;
  private final Tensor[] matrices;
  private final Tensor sees;
  private final Tensor[] halves;
  private int rows;

  /** Adds its tensors to {@code named}, which then owns them. */
  RecurrentInputs(RecurrentState state, Map<String, Tensor> named) {
    this.state = state;
    shape = state.shape;
    int lead = shape.lead();
    int most = CpuBackend.CHUNK;
    earlier = add(named, "earlier_", shape.convolutionLayers, lead * shape.width, 0);
    back = add(named, "back_", lead, most * (lead + most), 0, 1, 2);
    matrices = add(named, "matrix_", shape.scanLayers, shape.matrixElements(), 0);
    sees = add(named, "sees_", 1, most * most, 0, 2, 3)[0];
    halves = add(named, "halves_", 1 + HALVINGS, most * most, 2, 3);
    for (Tensor tensor : earlier) tensor.reshape(1, lead, shape.width);
    for (Tensor tensor : matrices) tensor.reshape(1, shape.heads, shape.keySize, shape.valueSize);
    for (RecurrentLog log : state.logs) {
      if (log.layers > 0) named.put("new_" + log.name, log.newRows);
    }
  }

  private static Tensor[] add(Map<String, Tensor> named, String prefix, int count, long capacity, int... free) {
    Tensor[] tensors = new Tensor.Stack(count, Tensor.Type.FLOAT32, capacity, free).tensors;
    for (int index = 0; index < count; index++) named.put(prefix + index, tensors[index]);
    return tensors;
  }

  /** Readies a step of {@code count} rows. */
  void prepare(int count) {
    if (count != rows) resize(count);
    state.fold();
    spread(FloatBuffer.wrap(state.inputs.leadAfter(0)), earlier);
    spread(state.matrices.floats.duplicate(), matrices);
  }

  /** Gives each layer's tensor its part of {@code source}. */
  private static void spread(FloatBuffer source, Tensor[] layers) {
    source.position(0);
    for (Tensor layer : layers) {
      source.limit(source.position() + (int) layer.capacity);
      layer.floats.position(0);
      layer.floats.put(source);
    }
  }

  /** The app's rows always form a chain, so these depend on their number alone. */
  private void resize(int count) {
    for (RecurrentLog log : state.logs) {
      if (log.layers > 0) log.newRows.reshape(count, log.layers, log.heads, log.size);
    }
    for (int index = 0; index < back.length; index++) fillBack(back[index], count, index + 1);
    fillSees(count);
    for (int level = 0; level < halves.length; level++) fillHalves(halves[level], count, level);
    rows = count;
  }

  private static void putFlag(Tensor tensor, int index, boolean isSet) {
    tensor.floats.put(index, isSet ? 1 : 0);
  }

  private void fillBack(Tensor picks, int count, int distance) {
    int columns = shape.lead() + count;
    picks.reshape(1, count, columns);
    for (int row = 0; row < count; row++) {
      int source = shape.lead() + row - distance;
      for (int column = 0; column < columns; column++) putFlag(picks, row * columns + column, column == source);
    }
  }

  private void fillSees(int count) {
    sees.reshape(1, 1, count, count);
    for (int row = 0; row < count; row++) {
      for (int column = 0; column < count; column++) putFlag(sees, row * count + column, column <= row);
    }
  }

  /** A row and an earlier one are in the two halves of a block of 2^level if that is their highest differing bit. */
  static int halvingLevel(int row, int column) {
    return Integer.SIZE - Integer.numberOfLeadingZeros(row ^ column);
  }

  private static void fillHalves(Tensor mask, int count, int level) {
    mask.reshape(1, 1, count, count);
    for (int row = 0; row < count; row++) {
      for (int column = 0; column < count; column++) {
        putFlag(mask, row * count + column, column <= row && halvingLevel(row, column) == level);
      }
    }
  }
}
