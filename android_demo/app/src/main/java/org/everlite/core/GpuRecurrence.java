package org.everlite.core;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Recurrent layers on the GPU. The scans' matrices stay there, and the convolutions' inputs cross at each step. */
final class GpuRecurrence {
  private final Recurrence shape;
  private final ResidentTensors matrices; // null without scans
  private float[][] earlier; // by layer, [lead, width]. It is replaced and never changed, so a snapshot can share it
  private float[][] snapshotEarlier;

  GpuRecurrence(GpuGraph graph, Recurrence shape) {
    this.shape = shape;
    List<String> names = new ArrayList<>();
    for (int layer = 0; layer < shape.scanLayers; layer++) names.add(GpuGraphs.RESIDENT + "matrix_" + layer);
    matrices = shape.hasScans() ? new ResidentTensors(graph.signature(GpuGraphs.stepName(1)), names) : null;
    earlier = zeros();
    snapshotEarlier = earlier;
  }

  private float[][] zeros() {
    return new float[shape.convolutionLayers][shape.lead() * shape.width];
  }

  /** Gives a step of {@code rows} rows its inputs, for {@code count} tokens. Padding sees nothing. */
  void prepare(GpuGraph.Signature step, int rows, int count) {
    for (int layer = 0; layer < earlier.length; layer++) step.put("earlier_" + layer, earlier[layer]);
    int columns = shape.lead() + rows;
    for (int distance = 1; distance <= shape.lead(); distance++) {
      float[] picks = new float[rows * columns];
      for (int row = 0; row < count; row++) picks[row * columns + shape.lead() + row - distance] = 1;
      step.put("back_" + (distance - 1), picks);
    }
    if (matrices != null) prepareScans(step, rows, count);
  }

  private void prepareScans(GpuGraph.Signature step, int rows, int count) {
    float[] sees = new float[rows * rows];
    for (int row = 0; row < count; row++) Arrays.fill(sees, row * rows, row * rows + row + 1, 1);
    step.put("sees_0", sees);
    for (int level = 0; step.takes("halves_" + level); level++) {
      float[] halves = new float[rows * rows];
      for (int row = 0; row < rows; row++) {
        for (int column = 0; column <= row; column++) {
          if (RecurrentInputs.halvingLevel(row, column) == level) halves[row * rows + column] = 1;
        }
      }
      step.put("halves_" + level, halves);
    }
    float[] last = new float[rows];
    last[count - 1] = 1;
    step.put("last", last);
    float[] real = new float[rows];
    Arrays.fill(real, 0, count, 1);
    step.put("real", real);
    matrices.passThrough(step);
  }

  /** Keeps the convolutions' last inputs, after that step has run. */
  void commit(GpuGraph.Signature step, int rows, int count) {
    int layers = shape.convolutionLayers;
    if (layers == 0) return;
    int width = shape.width;
    float[] inputs = new float[rows * layers * width];
    step.output("new_inputs", 0).download(0, 1, inputs);
    float[][] latest = zeros();
    for (int layer = 0; layer < layers; layer++) {
      for (int at = 0; at < shape.lead(); at++) {
        int row = count - shape.lead() + at; // a negative one came before the step
        if (row < 0) System.arraycopy(earlier[layer], (at + count) * width, latest[layer], at * width, width);
        else System.arraycopy(inputs, (row * layers + layer) * width, latest[layer], at * width, width);
      }
    }
    earlier = latest;
  }

  void takeSnapshot() {
    if (matrices != null) matrices.takeSnapshot();
    snapshotEarlier = earlier;
  }

  void clearSnapshot() {
    if (matrices != null) matrices.clearSnapshot();
    snapshotEarlier = zeros();
  }

  void restoreSnapshot() {
    if (matrices != null) matrices.restoreSnapshot();
    earlier = snapshotEarlier;
  }
}
