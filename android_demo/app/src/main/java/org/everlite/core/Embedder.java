package org.everlite.core;

import java.util.Collections;
import java.util.HashMap;
import java.util.Map;

/** Looks tokens up on the CPU, so that no table goes to the GPU. */
final class Embedder implements AutoCloseable {
  private final Graph graph;
  private final Map<String, Tensor> named = new HashMap<>();
  private final Map<String, Integer> widths; // by output
  private final Graph.Call call;
  private int rows;

  Embedder(Bundle bundle) {
    int mostRows = bundle.manifest.gpu.mostRows();
    graph = new Graph(bundle, Collections.singletonList(GpuGraphs.EMBED));
    try {
      widths = graph.outputWidths(GpuGraphs.EMBED);
      named.put("tokens", new Tensor(Tensor.Type.INT32, mostRows, 0));
      named.put("positions", new Tensor(Tensor.Type.INT32, mostRows, 0));
      for (String name : widths.keySet()) {
        named.put(name, new Tensor(Tensor.Type.FLOAT32, (long) mostRows * widths.get(name), 0));
      }
      call = graph.new Call(GpuGraphs.EMBED, named);
    } catch (RuntimeException | OutOfMemoryError error) {
      close();
      throw error;
    }
  }

  /** Gives a step its embedded rows, one for each token. */
  void prepare(GpuGraph.Signature step, int[] tokens, int[] positions) {
    if (tokens.length != rows) {
      rows = tokens.length;
      named.get("tokens").reshape(rows);
      named.get("positions").reshape(rows);
      for (String name : widths.keySet()) named.get(name).reshape(rows, widths.get(name));
    }
    named.get("tokens").bytes.asIntBuffer().put(tokens);
    named.get("positions").bytes.asIntBuffer().put(positions);
    call.run();
    for (String name : widths.keySet()) {
      float[] values = new float[rows * widths.get(name)];
      named.get(name).floats.duplicate().get(values);
      step.put(name, values);
    }
  }

  @Override
  public void close() {
    for (Tensor tensor : named.values()) tensor.close();
    graph.close();
  }
}
