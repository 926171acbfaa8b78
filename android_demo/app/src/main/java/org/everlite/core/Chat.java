package org.everlite.core;

import java.io.File;
import java.io.IOException;
import java.util.Random;

/** A conversation that never ends for lack of room. It owns the model. One thread may use it at a time. */
final class Chat implements AutoCloseable {
  interface Reader {
    /** Called after each step, with any new text. Returning false stops the answer. */
    boolean accept(String text);
  }

  private static final int KEEP = 4;

  final Manifest manifest;
  private final TurnFormat format;
  private final Sampler sampler;
  private final Rule rule;
  private Tokenizer tokenizer;
  private Graph graph;
  Executor executor;
  double rate; // tokens a second, of the latest answer

  Chat(Bundle bundle, WeightCache weights, int context, int threads) throws IOException {
    manifest = bundle.manifest;
    format = new TurnFormat(manifest.turns);
    sampler = new Sampler(manifest.sampling, new Random());
    Native.load();
    try {
      tokenizer = new Tokenizer(new File(bundle.folder, Manifest.TOKENIZER));
      rule = rule(Math.min(context, manifest.maxContext));
      graph = weights.compile(bundle, threads);
      clear();
    } catch (IOException | RuntimeException | OutOfMemoryError error) {
      close();
      throw error;
    }
  }

  private boolean isBlank(int token) {
    return tokenizer.decode(false, token).matches("\\s+");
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
    int[] a = encode(true, "a"), b = encode(true, "1");
    int shared = 0, drop = Math.max(1, context / 16);
    while (shared < Math.min(a.length, b.length) && a[shared] == b[shared]) shared++;
    int system = shared - 1;
    while (system >= 0 && !turns.startsAt(a, system)) system--;
    int most = Math.min(context / 2, context - drop);
    return new Rule(context, Math.max(KEEP, Math.min(system < 0 ? shared : system, most)), drop, turns);
  }

  private boolean stops(int token) {
    return manifest.stopTokens.contains(token);
  }

  private int[] encode(boolean first, String message) {
    String before = first ? format.beforeFirst : format.beforeLater;
    return tokenizer.encode(before, format.trim ? message.trim() : message, format.after);
  }

  /** Starts a new conversation. */
  void clear() {
    if (executor != null) executor.close();
    executor = null; // so that its memory can go before the next is allocated
    executor = new Executor(graph, manifest, rule);
  }

  /** The conversation keeps as much of the answer as was given to the reader. */
  void answer(String message, int mostTokens, Reader reader) {
    executor.append(encode(executor.recent(1).length == 0, message));
    Detokenizer text = new Detokenizer(tokenizer);
    long start = 0;
    for (int written = 0; written < mostTokens; ) {
      executor.step();
      if (executor.unread() > 0) {
        if (reader.accept("")) continue;
        break;
      }
      float[] scores = executor.logits();
      Sampler.suppress(scores, manifest.suppressTokens);
      if (written == 0) Sampler.suppress(scores, manifest.beginSuppressTokens);
      int token = sampler.pick(scores, executor.recent(rule.context));
      if (written == 0) start = System.nanoTime();
      else rate = written * 1e9 / (System.nanoTime() - start);
      if (stops(token)) break; // the next turn's markup closes this one
      executor.append(token);
      written++;
      if (!reader.accept(text.push(token))) break;
    }
    reader.accept(text.flush());
  }

  @Override
  public void close() {
    if (executor != null) executor.close();
    if (graph != null) graph.close();
    if (tokenizer != null) tokenizer.close();
  }
}
