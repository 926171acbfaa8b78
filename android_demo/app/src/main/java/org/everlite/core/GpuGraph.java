package org.everlite.core;

import java.io.File;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Some signatures of a .tflite file, compiled for the GPU, and their buffers. One thread may use it at a time. */
final class GpuGraph implements AutoCloseable {
  private final long[] handles = new long[Graph.HANDLES];
  private final ByteBuffer gpuSettings; // LiteRT copies none of these three
  private final ByteBuffer runtimeSettings;
  private final ByteBuffer magicNumbers;
  private final Map<String, GpuBuffer> buffers = new HashMap<>();
  private final Map<String, Signature> signatures = new HashMap<>();
  private final long fileBytes;
  private long file; // the address of its mapping

  /** It fails unless the accelerator takes every operator. {@code slots} replace the manifest's placeholders. */
  GpuGraph(Bundle bundle, List<String> selected, int[] slots, String settings) {
    gpuSettings = Native.text(settings);
    runtimeSettings = Native.text(Selection.asToml(selected));
    magicNumbers = magicNumbers(bundle.manifest.gpu.placeholders, slots);
    fileBytes = bundle.manifest.size(Manifest.GRAPH);
    file = Native.map(Native.text(new File(bundle.folder, Manifest.GRAPH).getPath()), fileBytes);
    if (file == 0) throw new EverliteException("The model's file cannot be mapped for the GPU.");
    int status = Native.compileForGpu(file, fileBytes, magicNumbers, gpuSettings, runtimeSettings, handles);
    if (status != 0) {
      close();
      throw new EverliteException(
          "LiteRT found no GPU that it can use, or could not compile this model for it (status " + status + ").");
    }
  }

  /** LiteRtMagicNumberConfigs: a count, then for each a placeholder, its size and a null prefix of signatures. */
  private static ByteBuffer magicNumbers(int[] placeholders, int[] sizes) {
    ByteBuffer memory = Native.allocate(8 + 24L * sizes.length);
    memory.putLong(sizes.length);
    for (int at = 0; at < sizes.length; at++) {
      memory.putLong(placeholders[at]);
      memory.putLong(sizes[at]);
      memory.putLong(0);
    }
    return memory;
  }

  Signature signature(String name) {
    if (handles[Graph.COMPILED] == 0) throw new IllegalStateException("the graph is closed");
    if (!signatures.containsKey(name)) signatures.put(name, new Signature(name));
    return signatures.get(name);
  }

  /** Every input must be given before each run. Outputs that are not given go to buffers of its own. */
  final class Signature {
    private final int index;
    private final int inputs;
    private final List<String> names; // the inputs, then the outputs
    private final int[][] forms;
    private final GpuBuffer[] given; // for the next run
    private final ByteBuffer table;

    private Signature(String name) {
      long model = handles[Graph.MODEL];
      index = Graph.signatureIndex(model, name);
      names = Graph.tensorNames(model, index, false);
      inputs = names.size();
      names.addAll(Graph.tensorNames(model, index, true));
      forms = new int[names.size()][];
      for (int at = 0; at < forms.length; at++) {
        forms[at] = Native.tensorForm(model, index, at >= inputs, withinSide(at));
        if (forms[at] == null) throw Graph.disagreement(names.get(at));
      }
      given = new GpuBuffer[names.size()];
      table = Native.allocate(8L * names.size());
    }

    boolean takes(String name) {
      return names.subList(0, inputs).contains(name);
    }

    void put(String name, float[] values) {
      ownInput(name).upload(values);
    }

    void put(String name, int[] values) {
      ownInput(name).upload(values);
    }

    void readFrom(String name, GpuBuffer buffer) {
      give(inputAt(name), buffer);
    }

    /** The buffer must not be an input of the same run. The accelerator would only log that, and do nothing. */
    void writeTo(String name, GpuBuffer buffer) {
      give(outputAt(name), buffer);
    }

    /** One of any number of buffers that can take an output. Copy 0 is the signature's own. */
    GpuBuffer output(String name, int copy) {
      return buffer(outputAt(name), copy);
    }

    /** It may return before the GPU has finished. */
    void run() {
      for (int at = 0; at < given.length; at++) {
        if (given[at] == null && at < inputs) throw Graph.disagreement(names.get(at));
        if (given[at] == null) given[at] = buffer(at, 0);
        table.putLong(8 * at, given[at].handle);
      }
      Arrays.fill(given, null);
      int status = Native.run(handles[Graph.COMPILED], index, table, inputs, given.length - inputs);
      if (status != 0) throw new EverliteException("The GPU failed in a step (status " + status + ").");
    }

    private GpuBuffer ownInput(String name) {
      int at = inputAt(name);
      given[at] = buffer(at, 0);
      return given[at];
    }

    private void give(int at, GpuBuffer buffer) {
      if (!Arrays.equals(buffer.form, forms[at])) throw Graph.disagreement(names.get(at));
      given[at] = buffer;
    }

    private int inputAt(String name) {
      if (!takes(name)) throw Graph.disagreement(name);
      return names.indexOf(name);
    }

    private int outputAt(String name) {
      int at = names.lastIndexOf(name);
      if (at < inputs) throw Graph.disagreement(name);
      return at;
    }

    private int withinSide(int at) {
      return at < inputs ? at : at - inputs;
    }

    /** It lasts as long as the graph: the accelerator knows a buffer by its address, even after it is freed. */
    private GpuBuffer buffer(int at, int copy) {
      String key = index + "/" + at + "/" + copy;
      if (!buffers.containsKey(key)) {
        long handle = Native.createGpuTensor(handles, index, at >= inputs, withinSide(at));
        if (handle == 0) throw GpuBuffer.tooLittleMemory();
        buffers.put(key, new GpuBuffer(handle, names.get(at), forms[at]));
      }
      return buffers.get(key);
    }
  }

  @Override
  public void close() {
    for (GpuBuffer buffer : buffers.values()) Native.destroyTensor(buffer.handle);
    buffers.clear();
    Native.destroy(handles);
    Arrays.fill(handles, 0);
    if (file != 0) Native.unmap(file, fileBytes);
    file = 0;
  }
}
