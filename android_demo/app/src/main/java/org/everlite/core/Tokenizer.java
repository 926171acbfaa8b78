package org.everlite.core;

import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** The bundle's tokenizer.json, in the copy of Hugging Face's library that LiteRT-LM carries. */
final class Tokenizer implements AutoCloseable {
  private static final int MEGABYTES = 64;
  private static final int HEAD = 4096;
  private static final Pattern BATCH_SETTING =
      Pattern.compile("\"(?:truncation|padding)\"\\s*:\\s*(\\{(?:[^\\{\\}]++|\\{[^\\{\\}]*\\})*\\})");

  private long handle;

  Tokenizer(File file) throws IOException {
    byte[] json = Streams.read(new FileInputStream(file), file.getName(), MEGABYTES);
    String head = new String(json, 0, Math.min(json.length, HEAD), StandardCharsets.ISO_8859_1);
    if (head.startsWith("\u00ef\u00bb\u00bf")) Arrays.fill(json, 0, 3, (byte) ' '); // a byte-order mark
    for (Matcher setting = BATCH_SETTING.matcher(head); setting.find(); ) { // left from training; they would cut prompts
      Arrays.fill(json, setting.start(1), setting.end(1), (byte) ' ');
      System.arraycopy("null".getBytes(StandardCharsets.UTF_8), 0, json, setting.start(1), 4);
    }
    handle = Native.createTokenizer(Native.copy(json), json.length);
    if (handle == 0) throw new EverliteException("This app cannot read the bundle's tokenizer.");
  }

  /** Adds no BOS. A special token that is spelled out becomes that token. */
  int[] encode(String text) {
    byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
    return Native.encode(handle, Native.copy(bytes), bytes.length);
  }

  String decode(boolean skipSpecial, int... ids) {
    return new String(Native.decode(handle, ids, skipSpecial), StandardCharsets.UTF_8);
  }

  /**
   * Markup and messages in turn, markup first. A message is cut inside each special token that it spells, so it cannot
   * forge a turn.
   */
  int[] encodeChat(String... parts) {
    int[] ids = {};
    String pending = "";
    for (int index = 0; index < parts.length; index++) {
      int start = 0;
      if (index % 2 == 1) {
        for (int cut : cutsIn(parts[index])) {
          ids = joined(ids, encode(pending + parts[index].substring(start, cut)));
          pending = "";
          start = cut;
        }
      }
      pending += parts[index].substring(start);
    }
    return joined(ids, encode(pending));
  }

  /** After the first character of each special token in the text. */
  private int[] cutsIn(String text) {
    int[] cuts = {};
    int searched = 0;
    for (int token : encode(text)) {
      String spelling = decode(true, token).isEmpty() ? decode(false, token).trim() : "";
      int at = spelling.length() > 1 ? text.indexOf(spelling, searched) : -1;
      if (at < 0) continue;
      searched = at + spelling.length();
      cuts = joined(cuts, at + 1);
    }
    return cuts;
  }

  static int[] joined(int[] first, int... second) {
    int[] both = Arrays.copyOf(first, first.length + second.length);
    System.arraycopy(second, 0, both, first.length, second.length);
    return both;
  }

  @Override
  public void close() {
    if (handle != 0) Native.destroyTokenizer(handle);
    handle = 0;
  }
}
