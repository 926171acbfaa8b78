package org.everlite.core;

import java.io.File;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** A .tflite file, compiled for the CPU. One thread may use it at a time. */
final class Graph implements Engine {
  static final int HANDLES = 5; // that bridge.c makes for a graph
  static final int MODEL = 1;
  static final int COMPILED = 3;

  final Selection selection; // null if it cannot chat
  final StepTable stepTable; // null for built-in operators
  private final Manifest manifest;
  private final long[] handles = new long[HANDLES];
  private final ByteBuffer cpuSettings; // LiteRT does not copy them
  private final ByteBuffer runtimeSettings;

  /** With a null {@code weightCache}, the packed weights stay in memory. */
  Graph(Bundle bundle, Selection selection, int threads, File weightCache) {
    this(bundle, selection, selection.asToml(), threads, weightCache);
  }

  /** For small signatures of built-in operators. */
  Graph(Bundle bundle, List<String> signatures) {
    this(bundle, null, Selection.asToml(signatures), 1, null);
  }

  private Graph(Bundle bundle, Selection selection, String selected, int threads, File weightCache) {
    this.selection = selection;
    manifest = bundle.manifest;
    boolean fused = selection != null && selection.isFused();
    String cache = weightCache == null ? ":memory" : weightCache.getPath();
    cpuSettings = Native.text("num_threads = " + threads + "\nweight_cache_file_path = \"" + cache + "\"\n");
    runtimeSettings = Native.text(selected);
    stepTable = fused ? new StepTable(manifest.kvStates.size()) : null;
    ByteBuffer step = fused ? stepTable.memory : null;
    ByteBuffer path = Native.text(new File(bundle.folder, Manifest.GRAPH).getPath());
    int status = Native.compile(path, cpuSettings, runtimeSettings, step, threads, handles);
    if (status != 0) {
      close();
      throw new EverliteException("LiteRT cannot load this model (status " + status + ").");
    }
  }

  static EverliteException disagreement(String name) {
    return new EverliteException("The graph and its manifest disagree about " + name + ". Export the model again.");
  }

  static int signatureIndex(long model, String signature) {
    for (int index = 0; ; index++) {
      String name = Native.signatureName(model, index);
      if (name == null) throw disagreement(signature);
      if (name.equals(signature)) return index;
    }
  }

  /** In LiteRT's order. */
  static List<String> tensorNames(long model, int signature, boolean outputs) {
    List<String> names = new ArrayList<>();
    while (true) {
      String name = Native.tensorName(model, signature, outputs, names.size());
      if (name == null) return names;
      names.add(name);
    }
  }

  /** The last size of each output, by its name. */
  Map<String, Integer> outputWidths(String signature) {
    int index = signatureIndex(handles[MODEL], signature);
    List<String> names = tensorNames(handles[MODEL], index, true);
    Map<String, Integer> widths = new HashMap<>();
    for (int at = 0; at < names.size(); at++) {
      int[] form = Native.tensorForm(handles[MODEL], index, true, at);
      if (form == null) throw disagreement(names.get(at));
      widths.put(names.get(at), form[form.length - 1]);
    }
    return widths;
  }

  @Override
  public Backend newBackend(Rule rule) {
    return new CpuBackend(this, manifest, rule);
  }

  /** One signature, with the tensors that it runs on in whatever shapes they have at the time. */
  final class Call {
    private final List<Tensor> tensors = new ArrayList<>(); // the inputs, then the outputs
    private final ByteBuffer table;
    private final int index, inputs;
    private boolean checked;

    Call(String signature, Map<String, Tensor> named) {
      index = signatureIndex(handles[MODEL], signature);
      inputs = collect(named, false);
      collect(named, true);
      table = Native.allocate(8L * tensors.size());
    }

    private int collect(Map<String, Tensor> named, boolean outputs) {
      List<String> names = tensorNames(handles[MODEL], index, outputs);
      for (String name : names) {
        if (!named.containsKey(name)) throw disagreement(name);
        tensors.add(named.get(name));
      }
      return names.size();
    }

    void run() {
      if (handles[COMPILED] == 0) throw new IllegalStateException("the graph is closed");
      for (int at = 0; !checked && at < tensors.size(); at++) { // or LiteRT would read or write out of bounds
        int[] form = Native.tensorForm(handles[MODEL], index, at >= inputs, at < inputs ? at : at - inputs);
        if (!tensors.get(at).fits(form)) throw disagreement("a shape");
      }
      checked = true;
      for (int at = 0; at < tensors.size(); at++) table.putLong(8 * at, tensors.get(at).handle());
      int status = Native.run(handles[COMPILED], index, table, inputs, tensors.size() - inputs);
      if (status != 0) throw new EverliteException("LiteRT failed in a step (status " + status + ").");
    }
  }

  @Override
  public void close() {
    Native.destroy(handles);
    Arrays.fill(handles, 0);
  }
}
