package org.everlite.core;

import java.util.Arrays;

/** One stream of tokens. It splits them into steps, evicts and goes back, in the same way on any device. */
final class Executor implements AutoCloseable {
  /** How far it had read. The backend keeps the state. */
  private static final class Snapshot {
    final int length;
    final int dropped;
    final int evictions;

    Snapshot(int length, int dropped, int evictions) {
      this.length = length;
      this.dropped = dropped;
      this.evictions = evictions;
    }
  }

  final Rule rule;
  private final int vocabulary;
  private Backend backend; // null once closed
  private int[] tokens = new int[256];
  private int count, length, dropped, evictions; // `length` of the `count` tokens have been read
  private int bookmark = Manifest.NONE; // the length at which the next snapshot is due
  private Snapshot snapshot = new Snapshot(0, 0, 0);
  private long rowsRead; // in all, so those read again too

  Executor(Engine engine, int vocabulary, Rule rule) {
    this.rule = rule;
    this.vocabulary = vocabulary;
    backend = engine.newBackend(rule);
  }

  /** After {@link #close}, it goes on with another engine, where all its tokens are unread. */
  void reopen(Engine engine) {
    backend = engine.newBackend(rule);
    length = 0;
    dropped = 0;
    evictions = 0;
    clearSnapshot();
  }

  void append(int... more) {
    for (int token : more) {
      if (token < 0 || token >= vocabulary) throw new EverliteException("Token " + token + " is out of range.");
    }
    if (count + more.length > tokens.length) tokens = Arrays.copyOf(tokens, 2 * (count + more.length));
    System.arraycopy(more, 0, tokens, count, more.length);
    count += more.length;
  }

  /** It will be quick to go back to {@code at} tokens, which are not yet all read. This replaces any earlier one. */
  void setBookmark(int at) {
    clearSnapshot();
    bookmark = at;
  }

  /** Keeps the first {@code kept} tokens. If it has read more, it goes back to the snapshot, or else to the start. */
  void truncate(int kept) {
    if (kept < 0 || kept > count) throw new IllegalArgumentException("there are not so many tokens");
    count = kept;
    if (kept >= length) return;
    if (kept < snapshot.length) clearSnapshot();
    backend.restoreSnapshot();
    length = snapshot.length;
    dropped = snapshot.dropped;
    evictions = snapshot.evictions;
  }

  private void takeSnapshot() {
    backend.takeSnapshot(length);
    snapshot = new Snapshot(length, dropped, evictions);
  }

  /** The snapshot is then that of no tokens. */
  private void clearSnapshot() {
    backend.clearSnapshot();
    snapshot = new Snapshot(0, 0, 0);
  }

  int count() {
    return count;
  }

  long rowsRead() {
    return rowsRead;
  }

  int unread() {
    return count - length;
  }

  int held() {
    return length - dropped;
  }

  int dropped() {
    return dropped;
  }

  int evictions() {
    return evictions;
  }

  /** The last {@code most} tokens, or all if there are fewer. */
  int[] recent(int most) {
    return Arrays.copyOfRange(tokens, Math.max(0, count - most), count);
  }

  /** No step crosses an eviction or the bookmark. */
  private int rowsToRead(int nowDropped) {
    int wanted = backend.rowsFor(unread());
    if (length < bookmark) wanted = Math.min(wanted, bookmark - length);
    return Math.min(wanted, rule.context + nowDropped - length);
  }

  /** Reads some of the unread tokens. */
  void step() {
    if (length == bookmark) takeSnapshot();
    int nowDropped = rule.droppedToAdmit(tokens, length, dropped);
    int rows = rowsToRead(nowDropped);
    backend.step(tokens, length, rows, nowDropped);
    if (nowDropped != dropped) evictions++;
    dropped = nowDropped;
    length += rows;
    rowsRead += rows;
  }

  /** What the model predicts once every token is read. The array is the backend's own. */
  float[] logits() {
    return backend.logits();
  }

  @Override
  public void close() {
    if (backend != null) backend.close();
    backend = null;
  }
}
