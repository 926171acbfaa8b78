package org.everlite.core;

/** The shapes of a model's recurrent layers. Those of a kind that it lacks are all zero. */
final class Recurrence {
  static final int MOST_PORTABLE_ROWS = 32; // in a step of built-in operators that has a scan

  final int convolutionLayers;
  final int width;
  final int taps;
  final int scanLayers;
  final int heads;
  final int keyHeads; // consecutive heads share a key
  final int keySize;
  final int valueSize;

  Recurrence(Json recurrence) {
    Json convolutions = recurrence.get("convolutions");
    Json scans = recurrence.get("scans");
    if (convolutions.isNull() && scans.isNull()) throw recurrence.wrong();
    convolutionLayers = size(convolutions, "layers", 1, 1024);
    width = size(convolutions, "width", 1, 1 << 17);
    taps = size(convolutions, "taps", 2, 64);
    scanLayers = size(scans, "layers", 1, 1024);
    heads = size(scans, "heads", 1, 1024);
    keyHeads = size(scans, "key_heads", 1, 1024);
    keySize = size(scans, "key_size", 1, 1024);
    valueSize = size(scans, "value_size", 1, 1024);
    if (hasScans() && heads % keyHeads != 0) throw scans.get("key_heads").wrong();
  }

  private static int size(Json layers, String name, int least, int most) {
    if (layers.isNull()) return 0;
    return layers.get(name).integer(least, most);
  }

  boolean hasScans() {
    return scanLayers > 0;
  }

  /** How many inputs before a token its convolutions read. */
  int lead() {
    return Math.max(0, taps - 1);
  }

  /** Of one scan layer's matrices. */
  long matrixElements() {
    return (long) heads * keySize * valueSize;
  }
}
