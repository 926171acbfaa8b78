package org.everlite.core;

/** Checks the GPU's logits against the CPU's. The accelerator only logs some errors, so nothing else shows them. */
final class GpuTrial {
  static final Rule RULE = new Rule(24, 4, 4, null);
  // Tokens before each comparison. They need a chunk with the head, a few rows, one row, and an eviction's transfers.
  private static final int[] PIECES = {18, 4, 1, 1, 1, 1};
  private static final String TEXT =
      "The sun had set, and the lamps were lit one by one along the river. Nobody in the town had seen the ship.";
  // Of the logits, against their spread. The CPU rounds activations to 8 bits, and the GPU does not.
  private static final double MOST_ERROR = 0.2;

  private final int[] text;
  private final int vocabulary;
  private final double[][] expected;

  /** It does not keep {@code cpu}, so the two devices need not hold the model at once. */
  GpuTrial(Engine cpu, Tokenizer tokenizer, int vocabulary) {
    this.vocabulary = vocabulary;
    text = tokenizer.encode(TEXT);
    if (text.length == 0) throw new EverliteException("The GPU cannot be checked, as the tokenizer gives no tokens.");
    expected = logits(cpu);
  }

  void check(GpuEngine gpu) {
    double[][] found = logits(gpu);
    double error = 0;
    double divergence = 0;
    for (int piece = 0; piece < PIECES.length; piece++) {
      error = Math.max(error, relativeError(expected[piece], found[piece]));
      divergence += divergence(expected[piece], found[piece]) / PIECES.length;
    }
    boolean agrees = error <= MOST_ERROR && divergence <= gpu.precision.mostDivergence;
    if (!agrees) throw new EverliteException("The GPU's results for this model are not the CPU's.");
  }

  /** [pieces, vocabulary]. */
  private double[][] logits(Engine engine) {
    double[][] rows = new double[PIECES.length][vocabulary];
    try (Executor executor = new Executor(engine, vocabulary, RULE)) {
      for (int piece = 0; piece < PIECES.length; piece++) {
        for (int at = 0; at < PIECES[piece]; at++) executor.append(text[executor.count() % text.length]);
        while (executor.unread() > 0) executor.step();
        float[] logits = executor.logits();
        for (int token = 0; token < vocabulary; token++) rows[piece][token] = logits[token];
      }
    }
    return rows;
  }

  private static double relativeError(double[] expected, double[] found) {
    double[] differences = new double[expected.length];
    for (int at = 0; at < expected.length; at++) differences[at] = found[at] - expected[at];
    return deviation(differences) / deviation(expected);
  }

  private static double deviation(double[] values) {
    double mean = 0;
    for (double value : values) mean += value / values.length;
    double variance = 0;
    for (double value : values) variance += (value - mean) * (value - mean) / values.length;
    return Math.sqrt(variance);
  }

  /** KL, between the softmaxes of two rows of logits. */
  private static double divergence(double[] expected, double[] found) {
    double expectedTotal = logSumExp(expected);
    double foundTotal = logSumExp(found);
    double sum = 0;
    for (int at = 0; at < expected.length; at++) {
      double logProbability = expected[at] - expectedTotal;
      sum += Math.exp(logProbability) * (logProbability - (found[at] - foundTotal));
    }
    return sum;
  }

  private static double logSumExp(double[] values) {
    double most = Double.NEGATIVE_INFINITY;
    for (double value : values) most = Math.max(most, value);
    double sum = 0;
    for (double value : values) sum += Math.exp(value - most);
    return most + Math.log(sum);
  }
}
