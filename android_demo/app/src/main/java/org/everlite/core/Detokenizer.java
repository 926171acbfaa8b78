package org.everlite.core;

/** Turns tokens into text as they come, and never splits a character. */
final class Detokenizer {
  private static final int MOST_PENDING = 32;

  private final Tokenizer tokenizer;
  private int[] anchor = {}, pending = {}; // some decoders strip a leading space, so later text is decoded behind a word

  Detokenizer(Tokenizer tokenizer) {
    this.tokenizer = tokenizer;
  }

  private String text() {
    return tokenizer.decode(true, Tokenizer.joined(anchor, pending)).substring(tokenizer.decode(true, anchor).length());
  }

  String push(int token) {
    pending = Tokenizer.joined(pending, token);
    return text().endsWith("\ufffd") && pending.length < MOST_PENDING ? "" : flush();
  }

  String flush() {
    String text = text();
    pending = new int[0];
    if (anchor.length == 0) anchor = tokenizer.encode("a");
    return text;
  }
}
