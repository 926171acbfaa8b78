package org.everlite.core;

/** One conversation's state on one device. {@link Executor} decides what it reads, and what it drops. */
interface Backend extends AutoCloseable {
  /** How many of the {@code unread} tokens it can take in its next step. */
  int rowsFor(int unread);

  /** Reads {@code rows} tokens after the first {@code length}, of which {@code dropped} are evicted. */
  void step(int[] tokens, int length, int rows, int dropped);

  /** After the last row of the latest step. The array may be used again. */
  float[] logits();

  /** Remembers its state after the {@code length} tokens that it has read. This replaces any earlier snapshot. */
  void takeSnapshot(int length);

  /** The snapshot is then that of no tokens, as it is at first. */
  void clearSnapshot();

  void restoreSnapshot();

  @Override
  void close();
}
