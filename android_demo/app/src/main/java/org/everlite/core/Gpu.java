package org.everlite.core;

import java.io.File;
import java.io.IOException;
import org.everlite.core.GpuEngine.Precision;

/** Starts models on the GPU. What must outlive the process, it keeps as empty files. */
public final class Gpu {
  private final File folder;
  private final File chosen; // exists while the user wants the GPU
  private final File starting; // exists while a model starts there, and so after a crash in a driver
  private final boolean sharesWeights;

  /**
   * It owns {@code folder}. Without {@code sharesWeights}, the GPU holds the weights once for each signature. Sharing
   * crashes if LiteRT and its accelerator were built with different C++ standard libraries.
   */
  public Gpu(File folder, boolean sharesWeights) {
    this.folder = folder;
    this.sharesWeights = sharesWeights;
    chosen = new File(folder, "chosen");
    starting = new File(folder, "starting");
  }

  /** Whether the app's LiteRT has the accelerator. This calls no driver, so it cannot tell whether there is one. */
  static boolean isOffered() {
    Native.load();
    return Native.hasGpuAccelerator();
  }

  boolean isChosen() {
    return chosen.exists();
  }

  void choose(boolean wanted) throws IOException {
    if (wanted) mark(chosen);
    else chosen.delete();
  }

  private void mark(File file) throws IOException {
    folder.mkdirs();
    file.createNewFile();
  }

  /** It exists once float16 has failed on the model. */
  private File float32Mark(Manifest manifest) {
    return new File(folder, "float32-" + manifest.sha256(Manifest.GRAPH));
  }

  /** Gives an engine that has passed its trial, or throws the reason why there is none. */
  GpuEngine open(Bundle bundle, Rule rule, Tokenizer tokenizer, WeightCache weights, int threads) throws IOException {
    if (starting.delete()) {
      throw new EverliteException("The app ended the last time that it started the GPU. Its driver may have crashed.");
    }
    if (bundle.manifest.gpu == null) {
      throw new EverliteException("The bundle has no graphs for the GPU. Export it again with --device gpu.");
    }
    GpuTrial trial;
    try (Engine cpu = weights.compile(bundle, threads)) {
      trial = new GpuTrial(cpu, tokenizer, bundle.manifest.vocabulary);
    }
    mark(starting);
    try {
      return firstToPass(bundle, rule, trial);
    } catch (OutOfMemoryError error) {
      throw new EverliteException("There is not enough memory to run this model on the GPU.");
    } finally {
      starting.delete();
    }
  }

  private GpuEngine firstToPass(Bundle bundle, Rule rule, GpuTrial trial) {
    if (!mayUseFloat16(bundle.manifest)) return tried(bundle, rule, trial, Precision.FLOAT32);
    try {
      return tried(bundle, rule, trial, Precision.FLOAT16);
    } catch (EverliteException inFloat16) {
      GpuEngine engine = tried(bundle, rule, trial, Precision.FLOAT32);
      avoidFloat16(bundle.manifest);
      return engine;
    }
  }

  private void avoidFloat16(Manifest manifest) {
    try {
      mark(float32Mark(manifest));
    } catch (IOException error) {
      // Float16 is then tried again, and fails as safely as it did.
    }
  }

  /** A scan's matrices would gather errors for ever, which a short trial does not show. */
  private boolean mayUseFloat16(Manifest manifest) {
    boolean hasScans = manifest.recurrence != null && manifest.recurrence.hasScans();
    return !hasScans && !manifest.float32Weights && !float32Mark(manifest).exists();
  }

  private GpuEngine tried(Bundle bundle, Rule rule, GpuTrial trial, Precision precision) {
    GpuEngine engine = new GpuEngine(bundle, rule, precision, sharesWeights);
    try {
      trial.check(engine);
      return engine;
    } catch (RuntimeException | OutOfMemoryError error) {
      engine.close();
      throw error;
    }
  }

  /** After a fault in a conversation. If float16 overflowed, the model's next start uses float32. */
  void learnFrom(GpuEngine failed) {
    if (failed.overflowed) avoidFloat16(failed.manifest);
  }
}
