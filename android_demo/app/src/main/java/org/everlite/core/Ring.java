package org.everlite.core;

import java.nio.FloatBuffer;

/** Which slot holds which token. The attention sinks own the first {@code keep} slots, and the rest take turns. */
final class Ring {
  private static final float MASK_VALUE = -1e30f;
  private static final int BUCKET_SLOTS = 64;
  private static final int FEWEST_SLOTS = 16;
  private static final int SPARE_SLOTS = 32;

  final int keep;
  private final int size, window;

  Ring(Rule rule, int window) {
    keep = rule.keep;
    size = Math.min(rule.context - keep, (window == Manifest.NONE ? rule.context : window) + SPARE_SLOTS);
    this.window = window == Manifest.NONE ? Integer.MAX_VALUE : window;
  }

  int slot(int token) {
    return token < keep ? token : keep + (token - keep) % size;
  }

  /** Slots that a step after {@code length} tokens reads. Each change is a change of shape, so it grows in buckets. */
  int capacity(int length) {
    return Math.max(FEWEST_SLOTS, (Math.min(length, keep + size) + BUCKET_SLOTS - 1) / BUCKET_SLOTS * BUCKET_SLOTS);
  }

  /** mask: [rows, slots + rows], for the rows after {@code length} tokens. */
  void fillMask(FloatBuffer mask, int slots, int rows, int length, int dropped) {
    for (int row = 0; row < rows; row++) {
      int start = row * (slots + rows), oldest = length + row - window + 1;
      for (int at = 0; at < slots + rows; at++) mask.put(start + at, MASK_VALUE);
      // Attention sinks count as standing just before the oldest survivor.
      for (int token = 0; token < Math.min(keep, length); token++) {
        if (token + dropped >= oldest) mask.put(start + token, 0);
      }
      for (int token = Math.max(keep + dropped, oldest); token < length; token++) mask.put(start + slot(token), 0);
      for (int own = Math.max(0, row - window + 1); own <= row; own++) mask.put(start + slots + own, 0);
    }
  }
}
