package org.everlite.core;

import java.util.List;

/** The part of a manifest that describes the GPU's signatures. docs/gpu.md lists their tensors. */
final class GpuGraphs {
  static final String EMBED = "gpu_embed";
  static final String HEAD = "gpu_head";
  static final String RESIDENT = "resident_"; // begins the name of each tensor that stays on the GPU
  static final int LOGITS_ROWS = 8; // a step of up to so many rows gives their logits, and the head takes so many
  static final int TRANSFER_ROWS = 64; // that one call reads from a cache, or writes to it

  final int[] rows; // of each step's signature, rising from 1
  final int[] placeholders; // by KV state: the prime that stands for its slots until it is compiled

  GpuGraphs(Json gpu, int states) {
    List<Json> listed = gpu.get("rows").items();
    if (listed.isEmpty()) throw gpu.get("rows").wrong();
    rows = new int[listed.size()];
    rows[0] = listed.get(0).integer(1, 1);
    for (int at = 1; at < rows.length; at++) rows[at] = listed.get(at).integer(rows[at - 1] + 1, 1024);
    placeholders = new int[states];
    for (int state = 0; state < states; state++) {
      Json prime = gpu.get("slots").get(stateName(state));
      placeholders[state] = prime.integer(3, 1 << 20);
      if (placeholders[state] % 2 == 0) throw prime.wrong();
    }
  }

  static String stateName(int state) {
    return "kv_" + state;
  }

  static String stepName(int rows) {
    return "gpu_step_" + rows;
  }

  static String readName(int state) {
    return "gpu_read_" + stateName(state);
  }

  static String writeName(int state) {
    return "gpu_write_" + stateName(state);
  }

  int mostRows() {
    return rows[rows.length - 1];
  }

  /** Of the smallest signature that takes {@code count} tokens. */
  int paddedRows(int count) {
    int at = 0;
    while (rows[at] < count) at++;
    return rows[at];
  }

  /** Whether LiteRT would take a size for a placeholder, and replace it in its turn. */
  boolean looksLikePlaceholder(int size) {
    for (int prime : placeholders) {
      if (size % prime == 0) return true;
    }
    return false;
  }
}
