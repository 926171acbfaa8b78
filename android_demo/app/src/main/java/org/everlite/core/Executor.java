package org.everlite.core;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** One stream of tokens and its state. A step that fails changes nothing. */
final class Executor implements AutoCloseable {
  /** How far it had read. The KV groups and the recurrent state keep their own parts. */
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

  static final int CHUNK = 64;

  final Rule rule;
  final Selection selection;
  private final Manifest manifest;
  private final StepTable stepTable; // null for built-in operators
  private final Map<String, Tensor> named = new HashMap<>(), headTensors = new HashMap<>();
  private final List<KVGroup> groups = new ArrayList<>();
  private final RecurrentState recurrent; // null if no layer is
  private final RecurrentInputs recurrentInputs; // null unless built-in operators read that state
  private final Angles[] angles;
  private final Graph.Call prefill, decode, head;
  private final float[] hidden, logits;
  private int[] tokens = new int[256];
  private int count, length, dropped, evictions, rows; // `length` of the `count` tokens have been read
  private int bookmark = Manifest.NONE; // the length at which the next snapshot is due
  private Snapshot snapshot = new Snapshot(0, 0, 0);
  private long rowsRead; // in all, so those read again too

  Executor(Graph graph, Manifest manifest, Rule rule) {
    this.rule = rule;
    this.manifest = manifest;
    selection = graph.selection;
    stepTable = graph.stepTable;
    hidden = new float[manifest.width];
    logits = new float[manifest.vocabulary];
    angles = new Angles[manifest.rotaries.size()];
    named.put("tokens", new Tensor(Tensor.Type.INT32, CHUNK, 0));
    named.put("positions", new Tensor(Tensor.Type.INT32, CHUNK, 0));
    named.put("hidden", new Tensor(Tensor.Type.FLOAT32, CHUNK * hidden.length, 0));
    for (int index = 0; index < angles.length; index++) {
      angles[index] = new Angles(manifest.rotaries.get(index), rule.context);
      named.put("cos_" + index, new Tensor(Tensor.Type.FLOAT32, CHUNK * angles[index].frequencies.length, 0));
      named.put("sin_" + index, new Tensor(Tensor.Type.FLOAT32, CHUNK * angles[index].frequencies.length, 0));
    }
    for (KVSpec spec : manifest.kvStates) {
      KVGroup group = new KVGroup(manifest, spec, rule, angles, selection.isFused());
      if (!selection.isFused()) group.addTo(named, groups.size());
      groups.add(group);
    }
    recurrent = manifest.recurrence == null ? null : new RecurrentState(manifest.recurrence);
    recurrentInputs = recurrent == null || selection.isFused() ? null : new RecurrentInputs(recurrent, named);
    headTensors.put("hidden", new Tensor(Tensor.Type.FLOAT32, hidden.length, 0));
    headTensors.put("logits", new Tensor(Tensor.Type.FLOAT32, logits.length, 0));
    headTensors.get("hidden").reshape(1, hidden.length);
    headTensors.get("logits").reshape(1, logits.length);
    named.put("logits", headTensors.get("logits"));
    prefill = graph.new Call(selection.prefill, named);
    decode = graph.new Call(selection.decode, named);
    head = graph.new Call(Selection.HEAD, headTensors);
  }

  void append(int... more) {
    for (int token : more) {
      if (token < 0 || token >= manifest.vocabulary) throw new EverliteException("Token " + token + " is out of range.");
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
    for (KVGroup group : groups) group.restoreSnapshot();
    if (recurrent != null) recurrent.restoreSnapshot();
    length = snapshot.length;
    dropped = snapshot.dropped;
    evictions = snapshot.evictions;
  }

  private void takeSnapshot() {
    if (recurrent != null) recurrent.takeSnapshot();
    for (KVGroup group : groups) group.takeSnapshot(length);
    snapshot = new Snapshot(length, dropped, evictions);
  }

  /** The snapshot is then that of no tokens. */
  private void clearSnapshot() {
    if (recurrent != null) recurrent.clearSnapshot();
    for (KVGroup group : groups) group.takeSnapshot(0);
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
    int wanted = unread();
    if (wanted > 1 && selection.prefillStopsEarly()) wanted--; // the last token needs every layer
    if (length < bookmark) wanted = Math.min(wanted, bookmark - length);
    wanted = Math.min(wanted, rule.context + nowDropped - length);
    return Math.min(wanted, selection.mostRows);
  }

  /** Reads some of the unread tokens. */
  void step() {
    if (length == bookmark) takeSnapshot();
    int nowDropped = rule.droppedToAdmit(tokens, length, dropped);
    int wanted = rowsToRead(nowDropped);
    if (wanted != rows) {
      named.get("tokens").reshape(wanted);
      named.get("positions").reshape(wanted);
      named.get("hidden").reshape(wanted, hidden.length);
      for (int index = 0; index < angles.length; index++) {
        named.get("cos_" + index).reshape(wanted, angles[index].frequencies.length);
        named.get("sin_" + index).reshape(wanted, angles[index].frequencies.length);
      }
      rows = wanted;
    }
    named.get("tokens").bytes.asIntBuffer().put(tokens, length, rows);
    for (int row = 0; row < rows; row++) named.get("positions").bytes.putInt(4 * row, length + row - nowDropped);
    for (int index = 0; index < angles.length; index++) {
      angles[index].fill(named.get("cos_" + index).floats, named.get("sin_" + index).floats, length, rows);
    }
    for (KVGroup group : groups) group.prepare(rows, length, nowDropped);
    if (recurrentInputs != null) recurrentInputs.prepare(rows);
    run(rows == 1 ? decode : prefill, nowDropped);
    for (KVGroup group : groups) group.commit(length, rows);
    if (recurrent != null) recurrent.commit(rows);
    if (nowDropped != dropped) evictions++;
    dropped = nowDropped;
    length += rows;
    rowsRead += rows;
  }

  private void run(Graph.Call call, int nowDropped) {
    if (stepTable == null) {
      call.run();
      return;
    }
    stepTable.begin(rows);
    for (int state = 0; state < groups.size(); state++) {
      stepTable.describe(state, groups.get(state), length, nowDropped);
    }
    if (recurrent != null) stepTable.describe(recurrent);
    call.run();
    stepTable.requireSuccess();
  }

  private void runHead() {
    named.get("hidden").floats.position((rows - 1) * hidden.length);
    named.get("hidden").floats.get(hidden);
    headTensors.get("hidden").floats.duplicate().put(hidden);
    head.run();
  }

  /** What the model predicts once every token is read. The array is the executor's own. */
  float[] logits() {
    if (!selection.isFused() || rows > 1) runHead(); // fused_decode includes it
    headTensors.get("logits").floats.duplicate().get(logits);
    return logits;
  }

  @Override
  public void close() {
    for (Tensor tensor : named.values()) tensor.close();
    for (Tensor tensor : headTensors.values()) tensor.close();
  }
}
