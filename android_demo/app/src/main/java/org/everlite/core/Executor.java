package org.everlite.core;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** One stream of tokens and its cache. A step that fails changes nothing. */
final class Executor implements AutoCloseable {
  static final int CHUNK = 64;

  final Rule rule;
  final Selection selection;
  private final Manifest manifest;
  private final StepTable stepTable; // null for built-in operators
  private final Map<String, Tensor> named = new HashMap<>(), headTensors = new HashMap<>();
  private final List<KVGroup> groups = new ArrayList<>();
  private final Angles[] angles;
  private final Graph.Call prefill, decode, head;
  private final float[] hidden, logits;
  private int[] tokens = new int[256];
  private int count, length, dropped, evictions, rows; // `length` of the `count` tokens have been read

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
      angles[index] = new Angles(manifest.rotaries.get(index), rule.context, manifest.headSize);
      named.put("cos_" + index, new Tensor(Tensor.Type.FLOAT32, CHUNK * angles[index].frequencies.length, 0));
      named.put("sin_" + index, new Tensor(Tensor.Type.FLOAT32, CHUNK * angles[index].frequencies.length, 0));
    }
    for (Map.Entry<Integer, List<Integer>> entry : manifest.kvGroups.entrySet()) {
      Ring ring = new Ring(rule, entry.getKey());
      KVGroup group = new KVGroup(manifest, entry.getValue(), ring, angles, selection.isFused());
      if (!selection.isFused()) group.addTo(named, groups.size(), entry.getValue());
      groups.add(group);
    }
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

  /** Reads some of the unread tokens. No step crosses an eviction. */
  void step() {
    int nowDropped = rule.droppedToAdmit(tokens, length, dropped);
    int wanted = Math.min(Math.min(unread(), CHUNK), rule.context + nowDropped - length);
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
    run(rows == 1 ? decode : prefill, nowDropped);
    for (KVGroup group : groups) group.commit(length, rows);
    if (nowDropped != dropped) evictions++;
    dropped = nowDropped;
    length += rows;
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
    call.run();
    stepTable.requireSuccess();
  }

  private void runHead() {
    named.get("hidden").floats.position((rows - 1) * hidden.length);
    named.get("hidden").floats.get(hidden);
    headTensors.get("hidden").floats.duplicate().put(hidden);
    head.run();
  }

  /** What the model predicts after the last step. The array is the executor's own. */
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
