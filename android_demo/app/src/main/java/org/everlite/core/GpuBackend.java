package org.everlite.core;

import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Runs the static signatures. Embedded rows, angles and masks go in, and logits come out. Any fault is final. */
final class GpuBackend implements Backend {
  private final GpuEngine engine;
  private final Manifest manifest;
  private final Angles[] angles;
  private final List<GpuCache> caches = new ArrayList<>();
  private final GpuRecurrence recurrent; // null if no layer is
  private final float[] logits;
  private int count; // tokens in the latest step
  private int rows; // the same, with its padding

  GpuBackend(GpuEngine engine, Rule rule) {
    this.engine = engine;
    manifest = engine.manifest;
    logits = new float[manifest.vocabulary];
    angles = new Angles[manifest.rotaries.size()];
    for (int index = 0; index < angles.length; index++) {
      angles[index] = new Angles(manifest.rotaries.get(index), rule.context);
    }
    for (int state = 0; state < engine.slots.length; state++) {
      caches.add(new GpuCache(engine.graph, manifest, state, engine.slots[state], rule, angles));
    }
    recurrent = manifest.recurrence == null ? null : new GpuRecurrence(engine.graph, manifest.recurrence);
  }

  @Override
  public int rowsFor(int unread) {
    return Math.min(unread, manifest.gpu.mostRows());
  }

  @Override
  public void step(int[] tokens, int length, int count, int dropped) {
    this.count = count;
    rows = manifest.gpu.paddedRows(count);
    GpuGraph.Signature step = engine.graph.signature(GpuGraphs.stepName(rows));
    putEmbedded(step, tokens, length, dropped);
    putAngles(step, length);
    for (GpuCache cache : caches) cache.prepare(step, rows, count, length, dropped);
    if (recurrent != null) recurrent.prepare(step, rows, count);
    step.run();
    if (recurrent != null) recurrent.commit(step, rows, count);
  }

  /** Padding repeats the first token, so it stays as finite as that does. */
  private void putEmbedded(GpuGraph.Signature step, int[] tokens, int length, int dropped) {
    int[] padded = new int[rows];
    Arrays.fill(padded, tokens[length]);
    System.arraycopy(tokens, length, padded, 0, count);
    int[] positions = new int[rows];
    Arrays.fill(positions, length - dropped);
    for (int row = 0; row < count; row++) positions[row] += row;
    engine.embedder.prepare(step, padded, positions);
  }

  private void putAngles(GpuGraph.Signature step, int length) {
    for (int index = 0; index < angles.length; index++) {
      if (!step.takes("cos_" + index)) continue;
      FloatBuffer cos = FloatBuffer.allocate(rows * angles[index].frequencies.length);
      FloatBuffer sin = FloatBuffer.allocate(cos.capacity());
      angles[index].fill(cos, sin, length, rows);
      step.put("cos_" + index, cos.array());
      step.put("sin_" + index, sin.array());
    }
  }

  @Override
  public float[] logits() {
    GpuGraph.Signature step = engine.graph.signature(GpuGraphs.stepName(rows));
    if (rows > GpuGraphs.LOGITS_ROWS) runHead(step);
    else step.output("logits", 0).download(count - 1, rows, logits);
    for (float logit : logits) {
      if (Float.isNaN(logit) || Float.isInfinite(logit)) {
        engine.overflowed = true;
        throw new EverliteException("The model's values overflowed on the GPU.");
      }
    }
    return logits;
  }

  private void runHead(GpuGraph.Signature step) {
    float[] hidden = new float[manifest.width];
    step.output("hidden", 0).download(count - 1, rows, hidden);
    GpuGraph.Signature head = engine.graph.signature(GpuGraphs.HEAD);
    head.put("hidden", Arrays.copyOf(hidden, GpuGraphs.LOGITS_ROWS * hidden.length));
    head.run();
    head.output("logits", 0).download(0, GpuGraphs.LOGITS_ROWS, logits);
  }

  @Override
  public void takeSnapshot(int length) {
    for (GpuCache cache : caches) cache.takeSnapshot();
    if (recurrent != null) recurrent.takeSnapshot();
  }

  @Override
  public void clearSnapshot() {
    for (GpuCache cache : caches) cache.clearSnapshot();
    if (recurrent != null) recurrent.clearSnapshot();
  }

  @Override
  public void restoreSnapshot() {
    for (GpuCache cache : caches) cache.restoreSnapshot();
    if (recurrent != null) recurrent.restoreSnapshot();
  }

  /** Its buffers are the engine's. */
  @Override
  public void close() {}
}
