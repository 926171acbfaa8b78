package org.everlite.core;

import java.io.File;
import java.io.IOException;
import java.util.Arrays;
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
  private final TurnFormat format;
  private final Sampler sampler;
  private final Rule rule;
  private Tokenizer tokenizer;
  private Graph graph;
  private Exchange latest; // null in a new conversation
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
  void clear() {
    if (executor != null) executor.close();
    executor = null; // so that its memory can go before the next is allocated
    latest = null;
    executor = new Executor(graph, manifest, rule);
  }

  /** The conversation keeps as much of the answer as was given to the reader. */
  void answer(String message, int mostTokens, Reader reader) {
    ask(message);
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
      if (!deliver(text.push(token), reader)) break;
    }
    deliver(text.flush(), reader);
  }

  @Override
  public void close() {
    if (executor != null) executor.close();
    if (graph != null) graph.close();
    if (tokenizer != null) tokenizer.close();
  }
}
