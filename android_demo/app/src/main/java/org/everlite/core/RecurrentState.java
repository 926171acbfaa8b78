package org.everlite.core;

import java.util.Arrays;

/**
 * What recurrent layers remember: matrices as they stood at a checkpoint, and logs of the rows read since. A step only
 * reads it, and eviction leaves it untouched.
 */
final class RecurrentState {
  final Recurrence shape;
  final Tensor matrices; // [scan layers, heads, key size, value size]
  final RecurrentLog inputs; // of the convolutions
  final RecurrentLog[] logs; // in the order of kernels.h
  private final RecurrentTable table;
  private final float[] snapshotMatrices;
  private float[] snapshotInputs;
  private int length; // rows in the logs

  RecurrentState(Recurrence shape) {
    this.shape = shape;
    matrices = new Tensor(Tensor.Type.FLOAT32, shape.scanLayers * shape.matrixElements());
    inputs = new RecurrentLog("inputs", shape.convolutionLayers, 1, shape.width, shape.lead());
    RecurrentLog keys = new RecurrentLog("keys", shape.scanLayers, shape.keyHeads, shape.keySize, 0);
    RecurrentLog deltas = new RecurrentLog("deltas", shape.scanLayers, shape.heads, shape.valueSize, 0);
    RecurrentLog decays = new RecurrentLog("decays", shape.scanLayers, shape.heads, 1, 0);
    logs = new RecurrentLog[] {inputs, keys, deltas, decays};
    table = new RecurrentTable(shape, matrices, logs);
    snapshotMatrices = new float[(int) matrices.capacity];
    snapshotInputs = inputs.leadAfter(0);
  }

  /** For the kernels, in a step of so many rows. */
  RecurrentTable describe(int rows) {
    table.describe(length, rows);
    return table;
  }

  /** Logs the rows of the step that has just run. */
  void commit(int rows) {
    for (int row = 0; row < rows; row++) {
      if (length == RecurrentLog.CAPACITY) fold();
      for (RecurrentLog log : logs) log.append(length, row);
      length++;
    }
  }

  /** Moves the checkpoint to the last token, which empties the logs. */
  void fold() {
    if (length == 0) return;
    float[] lead = inputs.leadAfter(length);
    table.fold(length);
    inputs.setLead(lead);
    length = 0;
  }

  void takeSnapshot() {
    fold();
    matrices.floats.position(0);
    matrices.floats.get(snapshotMatrices);
    snapshotInputs = inputs.leadAfter(0);
  }

  /** The snapshot is then that of no tokens. */
  void clearSnapshot() {
    Arrays.fill(snapshotMatrices, 0);
    Arrays.fill(snapshotInputs, 0);
  }

  void restoreSnapshot() {
    matrices.floats.position(0);
    matrices.floats.put(snapshotMatrices);
    inputs.setLead(snapshotInputs);
    length = 0;
  }
}
