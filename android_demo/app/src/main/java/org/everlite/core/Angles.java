package org.everlite.core;

import java.nio.FloatBuffer;
import java.util.List;

/** Rotary angles. They are computed as doubles, so a position in the billions is as exact as a small one. */
final class Angles {
  final double[] frequencies;
  private final double factor;

  Angles(Json rotary, int context) {
    Json after = rotary.get("long_after");
    boolean isLong = !after.isNull() && context > after.integer(0, Integer.MAX_VALUE);
    List<Json> values = rotary.get(isLong ? "long_frequencies" : "frequencies").items();
    if (values.isEmpty() || 2 * values.size() > KVSpec.MOST_HEAD_SIZE) throw rotary.wrong();
    frequencies = new double[values.size()];
    for (int i = 0; i < frequencies.length; i++) frequencies[i] = values.get(i).number(-1e9, 1e9);
    factor = rotary.get("factor").number(-1e9, 1e9);
  }

  /** Each buffer is [rows, frequencies]. */
  void fill(FloatBuffer cos, FloatBuffer sin, int first, int rows) {
    for (int row = 0, at = 0; row < rows; row++) {
      for (double frequency : frequencies) {
        cos.put(at, (float) Math.cos((first + row) * frequency) * (float) factor);
        sin.put(at++, (float) Math.sin((first + row) * frequency) * (float) factor);
      }
    }
  }

  /** Turns rotated keys [any, head size] in place, as if they stood {@code distance} positions later. */
  void advance(float[] keys, int headSize, int distance) {
    int half = frequencies.length;
    for (int i = 0; i < half; i++) {
      float cos = (float) Math.cos(distance * frequencies[i]), sin = (float) Math.sin(distance * frequencies[i]);
      for (int at = i; at < keys.length; at += headSize) {
        float a = keys[at], b = keys[at + half];
        keys[at] = a * cos - b * sin;
        keys[at + half] = b * cos + a * sin;
      }
    }
  }
}
