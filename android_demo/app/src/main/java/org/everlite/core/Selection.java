package org.everlite.core;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;

/** The signatures that the app runs of a graph. LiteRT prepares no others, so they may hold operators that it lacks. */
final class Selection {
  static final String HEAD = "head";
  private static final List<String> OPERATORS = Collections.singletonList("everlite.attention");
  private static final String FUSED_STEP = "fused_step";
  private static final String FUSED_DECODE = "fused_decode";
  private static final String PLAIN = "plain"; // slower than the built-in operators

  final String kernels; // their instruction set; null for built-in operators
  final String prefill;
  final String decode;

  Selection(Manifest manifest) {
    String fastest = Native.instructionSet();
    boolean fused =
        manifest.fusedSignatures.containsAll(Arrays.asList(FUSED_STEP, FUSED_DECODE))
            && OPERATORS.containsAll(manifest.fusedOperators)
            && !fastest.equals(PLAIN);
    if (fused) {
      kernels = fastest;
      prefill = FUSED_STEP;
      decode = FUSED_DECODE;
    } else {
      kernels = null;
      prefill = "prefill";
      decode = "decode";
    }
  }

  boolean isFused() {
    return kernels != null;
  }

  String asToml() {
    return "selected_signature_keys = [\"" + prefill + "\", \"" + decode + "\", \"" + HEAD + "\"]\n";
  }
}
