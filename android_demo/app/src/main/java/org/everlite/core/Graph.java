package org.everlite.core;

import java.io.File;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;

/** A .tflite file, compiled for the CPU. One thread may use it at a time. */
final class Graph implements AutoCloseable {
  private static final int MODEL = 1;
  private static final int COMPILED = 3;

  final Selection selection;
  final StepTable stepTable; // null for built-in operators
  private final long[] handles = new long[5];
  private final ByteBuffer cpuSettings; // LiteRT does not copy them
  private final ByteBuffer runtimeSettings;

  /** With a null {@code weightCache}, the packed weights stay in memory. */
  Graph(Bundle bundle, Selection selection, int threads, File weightCache) {
    this.selection = selection;
    String cache = weightCache == null ? ":memory" : weightCache.getPath();
    cpuSettings = Native.text("num_threads = " + threads + "\nweight_cache_file_path = \"" + cache + "\"\n");
    runtimeSettings = Native.text(selection.asToml());
    stepTable = selection.isFused() ? new StepTable(bundle.manifest.kvStates.size()) : null;
    ByteBuffer step = selection.isFused() ? stepTable.memory : null;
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

  /** One signature, with the tensors that it runs on in whatever shapes they have at the time. */
  final class Call {
    private final List<Tensor> tensors = new ArrayList<>(); // the inputs, then the outputs
    private final ByteBuffer table;
    private final int index, inputs;
    private boolean checked;

    Call(String signature, Map<String, Tensor> named) {
      int at = 0;
      for (String name; !signature.equals(name = Native.signatureName(handles[MODEL], at)); at++) {
        if (name == null) throw disagreement(signature);
      }
      index = at;
      inputs = collect(named, false);
      collect(named, true);
      table = Native.allocate(8L * tensors.size());
    }

    private int collect(Map<String, Tensor> named, boolean outputs) {
      int at = 0;
      for (String name; (name = Native.tensorName(handles[MODEL], index, outputs, at)) != null; at++) {
        if (!named.containsKey(name)) throw disagreement(name);
        tensors.add(named.get(name));
      }
      return at;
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
