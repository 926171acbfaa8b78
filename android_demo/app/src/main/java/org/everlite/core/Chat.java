package org.everlite.core;

import java.io.File;
import java.io.IOException;
import java.util.Arrays;
import java.util.Locale;
import java.util.Random;

/** A conversation that never ends for lack of room. It owns the model. One thread may use it at a time. */
final class Chat implements AutoCloseable {
  interface Reader {
    /** Called after each step, with any new text. Returning false stops the answer. */
    boolean accept(String text);
  }

  /** A message and its answer. */
  private static final class Exchange {
    final int start; // tokens before it
    final String before; // its opening markup
    final String message;
    final StringBuilder answer = new StringBuilder();

    Exchange(int start, String before, String message) {
      this.start = start;
      this.before = before;
      this.message = message;
    }
  }

  private static final int KEEP = 4;

  final Manifest manifest;
  private final Bundle bundle;
  private final WeightCache weights;
  private final Gpu gpu;
  private final int threads;
  private final TurnFormat format;
  private final Sampler sampler;
  private final Rule rule;
  private Tokenizer tokenizer;
  private Exchange latest; // null in a new conversation
  private String fallback; // why it left the GPU, until that is shown
  Engine engine; // null if a change of device failed, after which it can only be closed
  Executor executor;
  double rate; // tokens a second, of the latest answer

  Chat(Bundle bundle, WeightCache weights, Gpu gpu, int context, int threads) throws IOException {
    this.bundle = bundle;
    this.weights = weights;
    this.gpu = gpu;
    this.threads = threads;
    manifest = bundle.manifest;
    format = new TurnFormat(manifest.turns);
    sampler = new Sampler(manifest.sampling, new Random());
    Native.load();
    try {
      tokenizer = new Tokenizer(new File(bundle.folder, Manifest.TOKENIZER));
      rule = rule(Math.min(context, manifest.maxContext));
      useChosenDevice();
    } catch (IOException | RuntimeException | OutOfMemoryError error) {
      close();
      throw error;
    }
  }

  /** The conversation stays, and is read again before the next answer. */
  void useChosenDevice() throws IOException {
    closeEngine();
    if (gpu.isChosen()) {
      try {
        use(gpu.open(bundle, rule, tokenizer, weights, threads));
        return;
      } catch (EverliteException fault) {
        giveUpGpu(fault);
      }
    }
    use(weights.compile(bundle, threads));
  }

  private void use(Engine opened) {
    try {
      if (executor == null) executor = new Executor(opened, manifest.vocabulary, rule);
      else executor.reopen(opened);
    } catch (RuntimeException | OutOfMemoryError error) {
      opened.close();
      throw error;
    }
    engine = opened;
  }

  private void giveUpGpu(EverliteException fault) throws IOException {
    fallback = fault.getMessage() + " The model runs on the CPU instead.";
    gpu.choose(false);
  }

  /** Moves to the CPU after a fault on the GPU. One on the CPU is thrown again. */
  private void recoverFrom(EverliteException fault) throws IOException {
    if (!(engine instanceof GpuEngine)) throw fault;
    GpuEngine failed = (GpuEngine) engine;
    giveUpGpu(fault);
    useChosenDevice();
    gpu.learnFrom(failed);
  }

  /** Why it last left the GPU, once. Otherwise null. */
  String takeFallback() {
    String message = fallback;
    fallback = null;
    return message;
  }

  /** CPU, or GPU and its precision. */
  String device() {
    if (!(engine instanceof GpuEngine)) return "CPU";
    return "GPU, " + ((GpuEngine) engine).precision.name().toLowerCase(Locale.ROOT);
  }

  private boolean isBlank(int token) {
    String text = tokenizer.decode(false, token);
    return !text.isEmpty() && TurnFormat.trimmed(text).isEmpty();
  }

  /** It keeps the system prompt, and drops whole turns where it can. */
  private Rule rule(int context) {
    Rule.Turns turns =
        new Rule.Turns() {
          /** At the first token after a stop token that is not white space. */
          @Override
          public boolean startsAt(int[] tokens, int index) {
            int before = index - 1;
            if (before > 0 && !stops(tokens[before]) && stops(tokens[before - 1]) && isBlank(tokens[before])) before--;
            return before >= 0 && stops(tokens[before]) && !isBlank(tokens[index]);
          }
        };
    int[] a = tokenizer.encodeChat(format.beforeFirst, "a", format.afterLatest);
    int[] b = tokenizer.encodeChat(format.beforeFirst, "1", format.afterLatest);
    int shared = commonPrefix(a, b);
    int drop = Math.max(1, context / 16);
    int system = shared - 1;
    while (system >= 0 && !turns.startsAt(a, system)) system--;
    int most = Math.min(context / 2, context - drop);
    return new Rule(context, Math.max(KEEP, Math.min(system < 0 ? shared : system, most)), drop, turns);
  }

  private boolean stops(int token) {
    return manifest.stopTokens.contains(token);
  }

  private static int commonPrefix(int[] a, int[] b) {
    int shared = 0;
    while (shared < Math.min(a.length, b.length) && a[shared] == b[shared]) shared++;
    return shared;
  }

  /**
   * Gives the latest exchange the tokens that the template has for an earlier one. It may drop thoughts, trim the
   * answer or open it otherwise, and the tokenizer may spell the text with other tokens than the model did.
   */
  private void rewriteLatest() {
    String answer = format.earlierAnswer(latest.answer.toString());
    int[] wanted = tokenizer.encodeChat(latest.before, latest.message, format.afterEarlier, answer);
    int shared = commonPrefix(wanted, executor.recent(executor.count() - latest.start));
    executor.truncate(latest.start + shared);
    executor.append(Arrays.copyOfRange(wanted, shared, wanted.length));
  }

  /** Appends the message, with a bookmark before all that {@link #rewriteLatest} may change. */
  private void ask(String message) {
    if (latest != null) rewriteLatest();
    String before = latest == null ? format.beforeFirst : format.beforeLater;
    latest = new Exchange(executor.count(), before, format.message(message));
    int[] prompt = tokenizer.encodeChat(before, latest.message, format.afterLatest);
    int[] later = tokenizer.encodeChat(before, latest.message, format.afterEarlier);
    int lasting = Math.max(0, commonPrefix(prompt, later) - 1); // the last token may merge with the answer's text
    executor.append(prompt);
    executor.setBookmark(latest.start + lasting);
  }

  /** Records the text, and returns whether the reader wants more. */
  private boolean deliver(String text, Reader reader) {
    latest.answer.append(text);
    return reader.accept(text);
  }

  /** Starts a new conversation. */
  void clear() throws IOException {
    executor.close();
    executor = null; // so that its memory can go before the next is allocated
    latest = null;
    try {
      executor = new Executor(engine, manifest.vocabulary, rule);
    } catch (EverliteException fault) {
      recoverFrom(fault);
    }
  }

  /** Runs one step. It gives the logits if that read the last token, and otherwise null. */
  private float[] advance() throws IOException {
    try {
      executor.step();
      return executor.unread() > 0 ? null : executor.logits();
    } catch (EverliteException fault) {
      recoverFrom(fault);
      return null;
    }
  }

  /** The conversation keeps as much of the answer as was given to the reader. */
  void answer(String message, int mostTokens, Reader reader) throws IOException {
    ask(message);
    Detokenizer text = new Detokenizer(tokenizer);
    long start = 0;
    for (int written = 0; written < mostTokens; ) {
      float[] scores = advance();
      if (scores == null) {
        if (reader.accept("")) continue;
        break;
      }
      Sampler.suppress(scores, manifest.suppressTokens);
      if (written == 0) Sampler.suppress(scores, manifest.beginSuppressTokens);
      int token = sampler.pick(scores, executor.recent(rule.context));
      if (written == 0) start = System.nanoTime();
      else rate = written * 1e9 / (System.nanoTime() - start);
      if (stops(token)) break; // the next turn's markup closes this one
      executor.append(token);
      written++;
      if (!deliver(text.push(token), reader)) break;
    }
    deliver(text.flush(), reader);
  }

  private void closeEngine() {
    if (executor != null) executor.close();
    if (engine != null) engine.close();
    engine = null;
  }

  @Override
  public void close() {
    closeEngine();
    if (tokenizer != null) tokenizer.close();
  }
}
