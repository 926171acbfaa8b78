package org.everlite.core;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** The signatures that the app runs of a graph. LiteRT prepares no others, so they may hold operators that it lacks. */
final class Selection {
  static final String HEAD = "head";
  private static final List<String> OPERATORS =
      Arrays.asList("everlite.attention", "everlite.convolution", "everlite.scan", "everlite.experts");
  private static final String FUSED_STEP = "fused_step";
  private static final String FUSED_DECODE = "fused_decode";
  private static final String FUSED_FILL = "fused_fill";
  private static final String PLAIN = "plain"; // slower than the built-in operators

  final String kernels; // their instruction set; null for built-in operators
  final String prefill;
  final String decode;
  final int mostRows; // in a step

  Selection(Manifest manifest) {
    String fastest = Native.instructionSet();
    boolean fused =
        manifest.fusedSignatures.containsAll(Arrays.asList(FUSED_STEP, FUSED_DECODE))
            && OPERATORS.containsAll(manifest.fusedOperators)
            && !fastest.equals(PLAIN);
    if (fused) {
      kernels = fastest;
      prefill = manifest.fusedSignatures.contains(FUSED_FILL) ? FUSED_FILL : FUSED_STEP;
      decode = FUSED_DECODE;
      mostRows = CpuBackend.CHUNK;
    } else {
      kernels = null;
      prefill = "prefill";
      decode = "decode";
      mostRows = Math.min(CpuBackend.CHUNK, manifest.portableRows);
    }
  }

  boolean isFused() {
    return kernels != null;
  }

  /** Whether prefill leaves out the last layers, which write no state. It then predicts nothing. */
  boolean prefillStopsEarly() {
    return prefill.equals(FUSED_FILL);
  }

  String asToml() {
    return asToml(Arrays.asList(prefill, decode, HEAD));
  }

  /** The setting that has LiteRT prepare these signatures alone. */
  static String asToml(List<String> signatures) {
    List<String> quoted = new ArrayList<>();
    for (String name : signatures) quoted.add('"' + name + '"');
    return "selected_signature_keys = " + quoted + "\n";
  }
}
