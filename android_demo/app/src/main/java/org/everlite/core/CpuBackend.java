package org.everlite.core;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** A conversation's state in the host's memory, and its steps on the CPU. A step that fails changes nothing. */
final class CpuBackend implements Backend {
  static final int CHUNK = 64;

  private final Selection selection;
  private final StepTable stepTable; // null for built-in operators
  private final Map<String, Tensor> named = new HashMap<>(), headTensors = new HashMap<>();
  private final List<KVGroup> groups = new ArrayList<>();
  private final RecurrentState recurrent; // null if no layer is
  private final RecurrentInputs recurrentInputs; // null unless built-in operators read that state
  private final Angles[] angles;
  private final Graph.Call prefill, decode, head;
  private final float[] hidden, logits;
  private int rows; // in the latest step

  CpuBackend(Graph graph, Manifest manifest, Rule rule) {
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

  @Override
  public int rowsFor(int unread) {
    int wanted = unread;
    if (wanted > 1 && selection.prefillStopsEarly()) wanted--; // the last token needs every layer
    return Math.min(wanted, selection.mostRows);
  }

  @Override
  public void step(int[] tokens, int length, int wanted, int dropped) {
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
    for (int row = 0; row < rows; row++) named.get("positions").bytes.putInt(4 * row, length + row - dropped);
    for (int index = 0; index < angles.length; index++) {
      angles[index].fill(named.get("cos_" + index).floats, named.get("sin_" + index).floats, length, rows);
    }
    for (KVGroup group : groups) group.prepare(rows, length, dropped);
    if (recurrentInputs != null) recurrentInputs.prepare(rows);
    run(rows == 1 ? decode : prefill, length, dropped);
    for (KVGroup group : groups) group.commit(length, rows);
    if (recurrent != null) recurrent.commit(rows);
  }

  private void run(Graph.Call call, int length, int dropped) {
    if (stepTable == null) {
      call.run();
      return;
    }
    stepTable.begin(rows);
    for (int state = 0; state < groups.size(); state++) {
      stepTable.describe(state, groups.get(state), length, dropped);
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

  @Override
  public float[] logits() {
    if (!selection.isFused() || rows > 1) runHead(); // fused_decode includes it
    headTensors.get("logits").floats.duplicate().get(logits);
    return logits;
  }

  @Override
  public void takeSnapshot(int length) {
    if (recurrent != null) recurrent.takeSnapshot();
    for (KVGroup group : groups) group.takeSnapshot(length);
  }

  @Override
  public void clearSnapshot() {
    if (recurrent != null) recurrent.clearSnapshot();
    for (KVGroup group : groups) group.takeSnapshot(0);
  }

  @Override
  public void restoreSnapshot() {
    for (KVGroup group : groups) group.restoreSnapshot();
    if (recurrent != null) recurrent.restoreSnapshot();
  }

  @Override
  public void close() {
    for (Tensor tensor : named.values()) tensor.close();
    for (Tensor tensor : headTensors.values()) tensor.close();
  }
}
