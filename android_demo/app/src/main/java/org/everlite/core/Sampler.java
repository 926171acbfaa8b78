package org.everlite.core;

import java.util.Arrays;
import java.util.Random;

/** Picks the next token with the checkpoint's settings, in transformers' order. */
final class Sampler {
  private final double temperature, topP, minP;
  private final float penalty;
  private final int topK;
  private final Random random;

  Sampler(Json settings, Random random) {
    temperature = settings.get("temperature").number(0, 1000);
    topK = settings.get("top_k").integer(0, Integer.MAX_VALUE);
    topP = settings.get("top_p").number(0, 1);
    minP = settings.get("min_p").number(0, 1);
    penalty = (float) settings.get("repetition_penalty").number(0.001, 1000);
    this.random = random;
  }

  /** Rules these tokens out of a following {@link #pick}. */
  static void suppress(float[] scores, int[] tokens) {
    for (int token : tokens) scores[token] = Float.NEGATIVE_INFINITY;
  }

  /** Overwrites {@code scores}. */
  int pick(float[] scores, int[] recent) {
    if (penalty != 1) {
      float[] old = scores.clone(); // a token that repeats is penalised once
      for (int token : recent) scores[token] = old[token] < 0 ? old[token] * penalty : old[token] / penalty;
    }
    int best = 0;
    for (int token = 1; token < scores.length; token++) if (scores[token] > scores[best]) best = token;
    float top = scores[best];
    if (Float.isNaN(top) || Float.isInfinite(top)) throw new EverliteException("The model gives no finite score.");
    if (temperature == 0) return best;
    for (int token = 0; token < scores.length; token++) {
      scores[token] = (float) Math.exp((scores[token] - top) / temperature);
    }
    double floor = floor(scores), total = 0;
    for (float weight : scores) if (weight >= floor) total += weight;
    double mark = random.nextDouble() * total;
    for (int token = 0; token < scores.length; token++) {
      if (scores[token] >= floor && (mark -= scores[token]) < 0) return token;
    }
    return best;
  }

  /** The least weight that passes the filters. The best token's is 1. */
  private double floor(float[] weights) {
    if (topK == 0 && topP == 1) return minP;
    float[] pool = new float[weights.length];
    int count = 0;
    for (float weight : weights) if (weight > 1e-9f) pool[count++] = weight; // the rest would only slow the sort
    Arrays.sort(pool, 0, count);
    int first = topK > 0 ? Math.max(0, count - topK) : 0, at = count;
    double total = 0;
    for (int index = first; index < count; index++) total += pool[index];
    double left = topP * total;
    do left -= pool[--at];
    while (left > 0 && at > first);
    return Math.max(minP, pool[at]);
  }
}
