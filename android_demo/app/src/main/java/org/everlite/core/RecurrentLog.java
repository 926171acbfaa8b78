package org.everlite.core;

/** One kind of row that recurrent layers return for each token, and the latest of those rows. */
final class RecurrentLog {
  static final int CAPACITY = 16; // rows. Each takes memory, and time in every step; with fewer, there are more folds.

  final String name;
  final int layers;
  final int heads;
  final int size;
  final int lead; // rows from before the checkpoint
  final Tensor rows; // [layers, heads, lead + CAPACITY, size]
  final Tensor newRows; // [step's rows, layers, heads, size]
  private final float[] vector;

  RecurrentLog(String name, int layers, int heads, int size, int lead) {
    this.name = name;
    this.layers = layers;
    this.heads = heads;
    this.size = size;
    this.lead = lead;
    rows = new Tensor(Tensor.Type.FLOAT32, (lead + CAPACITY) * rowElements());
    newRows = new Tensor(Tensor.Type.FLOAT32, CpuBackend.CHUNK * rowElements(), 0);
    vector = new float[size];
  }

  long rowElements() {
    return (long) layers * heads * size;
  }

  /** {@code head} counts through all the layers, and {@code row} from the checkpoint. */
  private void seek(int head, int row) {
    rows.floats.position((head * (lead + CAPACITY) + lead + row) * size);
  }

  /** Logs a row of the step that has just run, after {@code length} others. */
  void append(int length, int stepRow) {
    newRows.floats.position(stepRow * layers * heads * size);
    for (int head = 0; head < layers * heads; head++) {
      newRows.floats.get(vector);
      seek(head, length);
      rows.floats.put(vector);
    }
  }

  /** A copy of what the token after {@code length} rows needs: [layers, heads, lead, size]. */
  float[] leadAfter(int length) {
    float[] values = new float[layers * heads * lead * size];
    for (int head = 0; head < layers * heads; head++) {
      seek(head, length - lead);
      rows.floats.get(values, head * lead * size, lead * size);
    }
    return values;
  }

  /** Puts what {@link #leadAfter} gave before the checkpoint. */
  void setLead(float[] values) {
    for (int head = 0; head < layers * heads; head++) {
      seek(head, -lead);
      rows.floats.put(values, head * lead * size, lead * size);
    }
  }
}
