package org.everlite.core;

import java.util.List;

/**
 * State that stays on the GPU. A run cannot write the buffers that it reads, so two sets take turns. A third is left
 * as it stood at the snapshot, which therefore copies nothing.
 */
final class ResidentTensors {
  private static final int SETS = 3;
  private static final int NO_SNAPSHOT = -1;

  private final List<String> names;
  private final GpuBuffer[][] sets;
  private int current;
  private int snapshot = NO_SNAPSHOT;
  private boolean isEmpty = true; // the current set is then zeroed before it is read, so only a step can fail

  /** They start as zeros. {@code names} are both inputs and outputs of {@code writer}. */
  ResidentTensors(GpuGraph.Signature writer, List<String> names) {
    this.names = names;
    sets = new GpuBuffer[SETS][names.size()];
    for (int set = 0; set < SETS; set++) {
      for (int at = 0; at < names.size(); at++) sets[set][at] = writer.output(names.get(at), set);
    }
    sets[SETS - 1][names.size() - 1].requireMemory();
  }

  /** Gives them to the signature's next run, as inputs. */
  void showTo(GpuGraph.Signature signature) {
    if (isEmpty) {
      for (GpuBuffer buffer : sets[current]) buffer.fill(0);
      isEmpty = false;
    }
    for (int at = 0; at < names.size(); at++) signature.readFrom(names.get(at), sets[current][at]);
  }

  /** As {@link #showTo}, and from then on they are what that run writes. */
  void passThrough(GpuGraph.Signature signature) {
    showTo(signature);
    int next = 0;
    while (next == current || next == snapshot) next++;
    for (int at = 0; at < names.size(); at++) signature.writeTo(names.get(at), sets[next][at]);
    current = next;
  }

  void takeSnapshot() {
    snapshot = isEmpty ? NO_SNAPSHOT : current;
  }

  void clearSnapshot() {
    snapshot = NO_SNAPSHOT;
  }

  void restoreSnapshot() {
    isEmpty = snapshot == NO_SNAPSHOT;
    if (!isEmpty) current = snapshot;
  }
}
