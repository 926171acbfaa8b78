package org.everlite.core;

import java.io.ByteArrayInputStream;
import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.charset.StandardCharsets;

/**
 * XNNPACK's packed weights, on disk. XNNPACK trusts any file that it is given, so the name holds the graph's hash, the
 * selected signatures, the build and the processor, and a file gets its name only once it is complete.
 */
public final class WeightCache {
  private final File folder;
  private final String build;

  /** It owns {@code folder}, and keeps one model's weights there. {@code build} must change when LiteRT does. */
  public WeightCache(File folder, String build) {
    this.folder = folder;
    this.build = build;
  }

  Graph compile(Bundle bundle, int threads) throws IOException {
    Selection selection = new Selection(bundle.manifest);
    String key = bundle.manifest.sha256(Manifest.GRAPH) + selection.asToml() + build + Machine.processor();
    String name = Streams.sha256(new ByteArrayInputStream(key.getBytes(StandardCharsets.UTF_8))).substring(0, 32);
    folder.mkdirs();
    File[] present = folder.listFiles();
    for (File file : present == null ? new File[0] : present) {
      if (file.getName().equals(name + "-" + file.length())) return new Graph(bundle, selection, threads, file);
      Streams.delete(file);
    }
    // XNNPACK aborts the process when a write fails.
    double needed = 1.25 * bundle.manifest.packedBytes() + (1 << 20);
    if (folder.getUsableSpace() < needed) return new Graph(bundle, selection, threads, null);
    File partial = new File(folder, "partial");
    new Graph(bundle, selection, threads, partial).close();
    try (RandomAccessFile written = new RandomAccessFile(partial, "rw")) {
      written.getFD().sync();
    }
    File whole = new File(folder, name + "-" + partial.length());
    return new Graph(bundle, selection, threads, partial.renameTo(whole) ? whole : null);
  }
}
