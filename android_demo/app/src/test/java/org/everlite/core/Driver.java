package org.everlite.core;

import java.io.BufferedReader;
import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Base64;
import java.util.Random;

/**
 * Runs the core on a desktop JVM, for the Python tests and benchmark. Each line of standard input is a JSON command,
 * and gets one line of JSON back. Text comes back in base 64. The one argument is a scratch folder.
 */
final class Driver {
  private final File scratch;
  private final WeightCache weights;
  private final Gpu gpu;
  private ChatWorker worker;
  private Chat chat;

  private Driver(File scratch) {
    this.scratch = scratch;
    weights = new WeightCache(new File(scratch, "packed"), "tests");
    gpu = new Gpu(new File(scratch, "gpu"), true);
  }

  private static int integer(Json value) {
    return value.integer(0, Integer.MAX_VALUE);
  }

  private static int[] integers(Json list) {
    return list.items().stream().mapToInt(Driver::integer).toArray();
  }

  private static String quoted(String text) {
    return text == null ? "null" : '"' + Base64.getEncoder().encodeToString(text.getBytes(StandardCharsets.UTF_8)) + '"';
  }

  private static float[] floats(Json list) {
    float[] values = new float[list.items().size()];
    for (int i = 0; i < values.length; i++) values[i] = (float) list.items().get(i).number(-1e30, 1e30);
    return values;
  }

  private static Json before(Json lengths, int piece) {
    return lengths.isNull() ? lengths : lengths.get(String.valueOf(piece));
  }

  private static String kernels(Engine engine) {
    return quoted(engine instanceof Graph graph ? graph.selection.kernels : null);
  }

  /** With `shares_weights` it is for the GPU, in float32 and with no trial. */
  private Engine compile(Json c, Bundle bundle, Rule rule) throws IOException {
    if (c.get("shares_weights").isNull()) return weights.compile(bundle, integer(c.get("threads")));
    return new GpuEngine(bundle, rule, GpuEngine.Precision.FLOAT32, c.get("shares_weights").flag());
  }

  /**
   * Reports the kernels that ran, and the dropped tokens and the logits after each piece of a trace. Before a piece,
   * `truncations` and `bookmarks` may have a length under its index.
   */
  private String replay(Json c) throws IOException {
    Bundle bundle = new Bundle(new File(c.get("bundle").text()));
    Rule rule = new Rule(integer(c.get("context")), integer(c.get("keep")), integer(c.get("drop")), null);
    StringBuilder result = new StringBuilder();
    try (Engine engine = compile(c, bundle, rule);
        Executor executor = new Executor(engine, bundle.manifest.vocabulary, rule)) {
      for (int index = 0; index < c.get("pieces").items().size(); index++) {
        Json kept = before(c.get("truncations"), index);
        Json bookmark = before(c.get("bookmarks"), index);
        if (!kept.isNull()) executor.truncate(integer(kept));
        if (!bookmark.isNull()) executor.setBookmark(integer(bookmark));
        executor.append(integers(c.get("pieces").items().get(index)));
        while (executor.unread() > 0) executor.step();
        result.append(",[").append(executor.dropped()).append(',').append(Arrays.toString(executor.logits())).append(']');
      }
      return String.format(
          "{\"kernels\":%s,\"pieces\":[%s],\"read\":%s}",
          kernels(engine), result.substring(1), executor.rowsRead());
    }
  }

  private String answer(Json c) throws IOException {
    StringBuilder text = new StringBuilder();
    chat.answer(c.get("message").text(), integer(c.get("tokens")), piece -> text.append(piece) != null);
    return String.format(
        "{\"text\":%s,\"tokens\":%s,\"held\":%s,\"evictions\":%s,\"rate\":%s,\"read\":%s,"
            + "\"device\":%s,\"fallback\":%s}",
        quoted(text.toString()), Arrays.toString(chat.executor.recent(Integer.MAX_VALUE)), chat.executor.held(),
        chat.executor.evictions(), chat.rate, chat.executor.rowsRead(), quoted(chat.device()),
        quoted(chat.takeFallback()));
  }

  private String sample(Json c) {
    Sampler sampler = new Sampler(c.get("settings"), new Random(0));
    float[] logits = floats(c.get("logits"));
    int[] counts = new int[logits.length], recent = integers(c.get("recent"));
    for (int left = integer(c.get("draws")); left > 0; left--) counts[sampler.pick(logits.clone(), recent)]++;
    return Arrays.toString(counts);
  }

  /** Does as the screen would, and reports the state once the worker is idle. */
  private String screen(Json c) throws InterruptedException {
    if (worker == null) worker = new ChatWorker(new File(scratch, "model"), weights, gpu, 64, 1);
    worker.listen(null);
    if (!c.get("stop_at").isNull()) {
      worker.listen(() -> {
        if (worker.state().held >= integer(c.get("stop_at"))) worker.stop();
      });
    }
    if (!c.get("import").isNull()) worker.load(name -> new FileInputStream(new File(c.get("import").text(), name)));
    else if (!c.get("message").isNull()) worker.send(c.get("message").text());
    else if (!c.get("clear").isNull()) worker.clear();
    else if (!c.get("gpu").isNull()) worker.chooseGpu(c.get("gpu").flag());
    else worker.load(null);
    while (worker.state().busy) Thread.sleep(2);
    ChatWorker.State s = worker.state();
    return String.format(
        "{\"model\":%s,\"error\":%s,\"messages\":%s,\"held\":%s,\"device\":%s,\"offered\":%s,\"chosen\":%s}",
        quoted(s.model), quoted(s.error), s.messages.size(), s.held, quoted(s.device), s.gpuOffered, s.gpuChosen);
  }

  private String run(Json c) throws IOException, InterruptedException {
    switch (c.get("do").text()) {
      case "replay":
        return replay(c);
      case "open":
        if (chat != null) chat.close();
        Bundle bundle = new Bundle(new File(c.get("bundle").text()));
        chat = null;
        gpu.choose(!c.get("gpu").isNull());
        chat = new Chat(bundle, weights, gpu, integer(c.get("context")), integer(c.get("threads")));
        return String.format("{\"kernels\":%s}", kernels(chat.engine));
      case "clear":
        chat.clear();
        return "{}";
      case "answer":
        return answer(c);
      case "sample":
        return sample(c);
      case "screen":
        return screen(c);
      default:
        throw c.get("do").wrong();
    }
  }

  private String reply(Json c) throws IOException, InterruptedException {
    try {
      return run(c);
    } catch (EverliteException error) {
      return String.format("{\"error\":%s}", quoted(error.getMessage()));
    }
  }

  public static void main(String[] arguments) throws IOException, InterruptedException {
    Native.load();
    Driver driver = new Driver(new File(arguments[0]));
    BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = lines.readLine()) != null; ) System.out.println(driver.reply(Json.parse("command", line)));
    System.exit(0);
  }
}
