package org.everlite.core;

import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** A text bundle's manifest.json. docs/bundles.md describes each field. */
final class Manifest {
  static final String NAME = "manifest.json";
  static final String GRAPH = "model.tflite";
  static final String TOKENIZER = "tokenizer.json";
  static final int NONE = -1;
  private static final int FORMAT_VERSION = 2;

  final String source;
  final int width, vocabulary, maxContext;
  final boolean int8Cache;
  final List<Json> rotaries;
  final int[] layerRotaries; // indices into `rotaries`, or NONE
  final List<KVSpec> kvStates = new ArrayList<>();
  final Recurrence recurrence; // null if no layer is recurrent
  final GpuGraphs gpu; // null unless it was exported for the GPU
  final boolean float32Weights;
  final int portableRows; // the most in a step of built-in operators
  final Set<Integer> stopTokens = new HashSet<>();
  final int[] suppressTokens; // never chosen
  final int[] beginSuppressTokens; // never chosen as an answer's first token
  final Set<String> fusedSignatures = new HashSet<>(); // those that need our own kernels
  final Set<String> fusedOperators = new HashSet<>();
  final Map<String, Json> files;
  final Json sampling, turns;
  private final Json tables;

  Manifest(String text) {
    Json root = Json.parse(NAME, text);
    int version = root.get("format_version").integer(1, Integer.MAX_VALUE);
    if (version > FORMAT_VERSION) {
      throw new EverliteException("The bundle has format " + version + ", which needs a newer version of this app.");
    }
    if (!root.get("kind").text().equals("text")) throw new EverliteException("This app runs text models only.");
    if (!root.get("static").isNull()) throw new EverliteException("This app cannot run another exporter's graph.");
    if (!root.get("captures").isNull()) {
      throw new EverliteException("This app does not draft. Export the model without --drafter.");
    }
    if (!root.get("learnt_positions").isNull() && root.get("learnt_positions").flag()) {
      throw new EverliteException("This app cannot run a model with learnt positions, since its chat must evict.");
    }
    source = root.get("source").text();
    width = root.get("width").integer(1, 1 << 16);
    vocabulary = root.get("vocabulary").integer(1, 1 << 22);
    maxContext = root.get("max_context").integer(1, Integer.MAX_VALUE);
    for (Json token : root.get("stop_tokens").items()) stopTokens.add(token.integer(0, vocabulary - 1));
    sampling = root.get("sampling");
    suppressTokens = tokenIds(root.get("suppress_tokens"));
    beginSuppressTokens = tokenIds(root.get("begin_suppress_tokens"));
    turns = root.get("turns");
    Json fused = root.get("fused");
    if (!fused.isNull()) {
      for (Json name : fused.get("signatures").items()) fusedSignatures.add(name.text());
      for (Json name : fused.get("operators").items()) fusedOperators.add(name.text());
    }

    Json cache = root.get("cache");
    int8Cache = cache.get("dtype").text().equals("int8");
    if (!int8Cache && !cache.get("dtype").text().equals("float32")) throw cache.get("dtype").wrong();
    rotaries = cache.get("rotaries").items();
    List<Json> layers = cache.get("layers").items();
    if (layers.isEmpty()) throw cache.get("layers").wrong();
    layerRotaries = new int[layers.size()];
    for (int index = 0; index < layers.size(); index++) {
      Json rotary = layers.get(index).get("rotary");
      layerRotaries[index] = rotary.isNull() ? NONE : rotary.integer(0, rotaries.size() - 1);
      stateFor(new KVSpec(cache, layers.get(index))).layers.add(index);
    }
    recurrence = root.get("recurrence").isNull() ? null : new Recurrence(root.get("recurrence"));
    portableRows = mostPortableRows(root.get("portable_rows"));
    gpu = root.get("gpu").isNull() ? null : new GpuGraphs(root.get("gpu"), kvStates.size());
    float32Weights = hasFloat32Weights(root.get("options"));

    files = root.get("files").fields();
    if (!files.containsKey(GRAPH) || !files.containsKey(TOKENIZER)) throw root.get("files").wrong();
    for (String name : files.keySet()) {
      if (!name.matches("[A-Za-z0-9][A-Za-z0-9._-]*")) throw root.get("files").wrong();
    }
    tables = root.get("tables");
    packedBytes(); // to refuse wrong tables before a bundle is copied
  }

  /** States are numbered in order of appearance. */
  private KVSpec stateFor(KVSpec layer) {
    for (KVSpec state : kvStates) {
      if (state.hasFormOf(layer)) return state;
    }
    kvStates.add(layer);
    return layer;
  }

  private static boolean hasFloat32Weights(Json options) {
    if (options.isNull() || options.get("weights").isNull()) return false;
    return options.get("weights").text().equals("float32");
  }

  private int mostPortableRows(Json forExperts) {
    int most = Integer.MAX_VALUE;
    if (!forExperts.isNull()) most = forExperts.integer(1, Integer.MAX_VALUE);
    if (recurrence != null && recurrence.hasScans()) most = Math.min(most, Recurrence.MOST_PORTABLE_ROWS);
    return most;
  }

  /** Of the graph's file, without the tables that are only looked up. Those stay where they are, mapped. */
  long packedBytes() {
    long bytes = size(GRAPH);
    if (tables.isNull()) return bytes;
    for (Json table : tables.items()) {
      long stop = (long) table.get("stop").number(1, size(GRAPH));
      long start = (long) table.get("start").number(0, stop - 1);
      bytes -= stop - start;
    }
    if (bytes <= 0) throw tables.wrong();
    return bytes;
  }

  /** A list that may be absent. */
  private int[] tokenIds(Json list) {
    if (list.isNull()) return new int[0];
    int[] ids = new int[list.items().size()];
    for (int index = 0; index < ids.length; index++) ids[index] = list.items().get(index).integer(0, vocabulary - 1);
    return ids;
  }

  long size(String file) {
    return (long) files.get(file).get("size").number(0, 1e15);
  }

  String sha256(String file) {
    Json hash = files.get(file).get("sha256");
    if (!hash.text().matches("[0-9a-f]{64}")) throw hash.wrong();
    return hash.text();
  }
}
