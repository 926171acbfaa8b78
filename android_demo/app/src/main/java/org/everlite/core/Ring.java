package org.everlite.core;

import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.List;

/** Which slot holds which token. The attention sinks own the first {@code keep} slots, and the rest take turns. */
final class Ring {
  /** Consecutive tokens in consecutive slots. */
  static final class Run {
    final int position; // of the first
    final int slot;
    final int count;

    Run(int position, int slot, int count) {
      this.position = position;
      this.slot = slot;
      this.count = count;
    }
  }

  private static final float MASK_VALUE = -1e30f;
  private static final int BUCKET_SLOTS = 64;
  private static final int FEWEST_SLOTS = 16;
  private static final int SPARE_SLOTS = 32;

  final int keep;
  final int window;
  private final int size;

  Ring(Rule rule, int window) {
    this(rule, window, SPARE_SLOTS);
  }

  /** {@code spare} slots are kept beyond a window. */
  Ring(Rule rule, int window, int spare) {
    keep = rule.keep;
    size = Math.min(rule.context - keep, (window == Manifest.NONE ? rule.context : window) + spare);
    this.window = window == Manifest.NONE ? Integer.MAX_VALUE : window;
  }

  boolean hasWindow() {
    return window != Integer.MAX_VALUE;
  }

  int slots() {
    return keep + size;
  }

  int slot(int token) {
    return token < keep ? token : keep + (token - keep) % size;
  }

  /** Whether {@code token} is the first to take the slot of one of the first {@code length}. */
  boolean displacesOneOf(int token, int length) {
    int displaced = token - size;
    return displaced >= keep && displaced < length;
  }

  /** Slots that a step after {@code length} tokens reads. Each change is a change of shape, so it grows in buckets. */
  int capacity(int length) {
    return Math.max(FEWEST_SLOTS, (Math.min(length, keep + size) + BUCKET_SLOTS - 1) / BUCKET_SLOTS * BUCKET_SLOTS);
  }

  /** What the rows after {@code length} tokens see of the cache, but for their windows. */
  List<Run> visible(int length, int dropped) {
    List<Run> runs = new ArrayList<>();
    runs.add(new Run(dropped, 0, Math.min(keep, length))); // attention sinks stand just before the oldest survivor
    int token = Math.max(keep + dropped, length + 1 - window);
    while (token < length) {
      int count = Math.min(length - token, keep + size - slot(token));
      runs.add(new Run(token, slot(token), count));
      token += count;
    }
    return runs;
  }

  /** mask: [rows, slots + rows], for the rows after {@code length} tokens. */
  void fillMask(FloatBuffer mask, int slots, int rows, int length, int dropped) {
    fillOwnMask(mask, slots, rows);
    for (Run run : visible(length, dropped)) {
      for (int row = 0; row < rows; row++) {
        int start = row * (slots + rows) + run.slot;
        int oldest = Math.max(run.position, length + row + 1 - window);
        for (int at = oldest - run.position; at < run.count; at++) mask.put(start + at, 0);
      }
    }
  }

  /** mask: [rows, slots + rows], in which the rows see each other and no slot. */
  void fillOwnMask(FloatBuffer mask, int slots, int rows) {
    for (int row = 0; row < rows; row++) {
      int start = row * (slots + rows);
      for (int at = 0; at < slots + rows; at++) mask.put(start + at, MASK_VALUE);
      for (int own = Math.max(0, row - window + 1); own <= row; own++) mask.put(start + slots + own, 0);
    }
  }
}
