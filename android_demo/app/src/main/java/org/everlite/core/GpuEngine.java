package org.everlite.core;

import java.util.ArrayList;
import java.util.List;

/** A bundle's GPU signatures, compiled for one precision and for rules up to one context. */
final class GpuEngine implements Engine {
  enum Precision {
    FLOAT16(1, 0.03), // it can give way to float32, so it is held to more
    FLOAT32(2, 0.25);

    final int code; // LiteRT's
    final double mostDivergence; // KL from the CPU, in a trial

    Precision(int code, double mostDivergence) {
      this.code = code;
      this.mostDivergence = mostDivergence;
    }
  }

  private static final int SLOT_MULTIPLE = 32;

  final Manifest manifest;
  final Precision precision;
  final int[] slots; // by KV state
  final Embedder embedder;
  final GpuGraph graph;
  boolean overflowed; // whether any logits were not finite

  GpuEngine(Bundle bundle, Rule rule, Precision precision, boolean sharesWeights) {
    this.precision = precision;
    manifest = bundle.manifest;
    List<String> signatures = new ArrayList<>();
    for (int rows : manifest.gpu.rows) signatures.add(GpuGraphs.stepName(rows));
    signatures.add(GpuGraphs.HEAD);
    slots = new int[manifest.kvStates.size()];
    for (int state = 0; state < slots.length; state++) {
      slots[state] = slotsFor(manifest.kvStates.get(state), rule);
      signatures.add(GpuGraphs.readName(state));
      signatures.add(GpuGraphs.writeName(state));
    }
    embedder = new Embedder(bundle);
    try {
      graph = new GpuGraph(bundle, signatures, slots, settings(sharesWeights));
    } catch (RuntimeException | OutOfMemoryError error) {
      embedder.close();
      throw error;
    }
  }

  private int slotsFor(KVSpec spec, Rule rule) {
    int needed = Math.max(GpuCache.ring(manifest, spec, rule).slots(), GpuTrial.RULE.context);
    int count = (needed + SLOT_MULTIPLE - 1) / SLOT_MULTIPLE * SLOT_MULTIPLE;
    while (manifest.gpu.looksLikePlaceholder(count)) count += SLOT_MULTIPLE;
    return count;
  }

  private String settings(boolean sharesWeights) {
    return "precision = " + precision.code + "\n"
        + "enable_constant_tensors_sharing = " + sharesWeights + "\n"
        + "madvise_original_shared_tensors = false\n" // it could undo the replacement of placeholders in nearby pages
        + "enable_infinite_float_capping = true\n"
        + "external_tensor_patterns = [\"" + GpuGraphs.RESIDENT + "\"]\n"; // these are read where they lie
  }

  /** Each one takes over the buffers of the last. */
  @Override
  public Backend newBackend(Rule rule) {
    return new GpuBackend(this, rule);
  }

  @Override
  public void close() {
    graph.close();
    embedder.close();
  }
}
