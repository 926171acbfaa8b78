package org.everlite.core;

import java.util.ArrayList;
import java.util.List;

/** The layers of the KV cache that have one window and one shape of heads, and so share a state. */
final class KVSpec {
  static final int MOST_HEAD_SIZE = 4096;

  final int window; // or Manifest.NONE
  final int heads;
  final int headSize;
  final List<Integer> layers = new ArrayList<>();

  /** That of one of the cache's layers, with none listed yet. */
  KVSpec(Json cache, Json layer) {
    Json span = layer.get("window");
    window = span.isNull() ? Manifest.NONE : span.integer(1, 1 << 30);
    heads = ownOrUsual(cache, layer, "heads").integer(1, 1024);
    headSize = ownOrUsual(cache, layer, "head_size").integer(1, MOST_HEAD_SIZE);
  }

  private static Json ownOrUsual(Json cache, Json layer, String name) {
    if (layer.get(name).isNull()) return cache.get(name);
    return layer.get(name);
  }

  /** {@code all} are the manifest's rotaries. A layer without one gets null. */
  Angles[] anglesByLayer(Manifest manifest, Angles[] all) {
    Angles[] angles = new Angles[layers.size()];
    for (int at = 0; at < angles.length; at++) {
      int rotary = manifest.layerRotaries[layers.get(at)];
      if (rotary == Manifest.NONE) continue;
      if (2 * all[rotary].frequencies.length > headSize) throw manifest.rotaries.get(rotary).wrong();
      angles[at] = all[rotary];
    }
    return angles;
  }

  boolean hasFormOf(KVSpec other) {
    return window == other.window && heads == other.heads && headSize == other.headSize;
  }
}
