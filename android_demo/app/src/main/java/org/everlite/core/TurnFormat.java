package org.everlite.core;

/** The chat template as plain strings. The export records them, since Java has no Jinja. */
final class TurnFormat {
  private enum Strip {
    NOTHING,
    NEWLINES,
    SPACE
  }

  final String beforeFirst; // the user's message, as are the next three
  final String beforeLater;
  final String afterLatest; // it asks for the answer
  final String afterEarlier; // up to the text of its answer
  private final boolean trim;
  private final String thoughtsEnd; // null if earlier answers stay whole
  private final Strip afterThoughts;

  TurnFormat(Json turns) {
    if (turns.isNull()) {
      throw new EverliteException("This model has no chat template that plain prefixes can express, so it cannot chat here.");
    }
    Json user = turns.get("user");
    Json assistant = turns.get("assistant");
    beforeFirst = turns.get("start").text() + turns.get("default_system").text() + user.get("prefix").text();
    beforeLater = assistant.get("suffix").text() + user.get("prefix").text();
    afterLatest = user.get("suffix").text() + turns.get("answer").text();
    afterEarlier = user.get("suffix").text() + assistant.get("prefix").text();
    trim = turns.get("trim").flag();
    Json thoughts = turns.get("thoughts");
    thoughtsEnd = thoughts.isNull() ? null : thoughts.get("end").text();
    afterThoughts = thoughts.isNull() ? Strip.NOTHING : strip(thoughts.get("strip"));
  }

  private static Strip strip(Json name) {
    if (name.text().equals("nothing")) return Strip.NOTHING;
    if (name.text().equals("newlines")) return Strip.NEWLINES;
    if (name.text().equals("space")) return Strip.SPACE;
    throw name.wrong();
  }

  /** Python's white space, and so Jinja's. That of {@link String#trim} is another set. */
  private static boolean isSpace(char character) {
    return Character.isWhitespace(character) || Character.isSpaceChar(character) || character == '\u0085';
  }

  static String trimmed(String text) {
    int start = 0;
    int end = text.length();
    while (start < end && isSpace(text.charAt(start))) start++;
    while (start < end && isSpace(text.charAt(end - 1))) end--;
    return text.substring(start, end);
  }

  /** What the template shows of a message. */
  String message(String text) {
    return trim ? trimmed(text) : text;
  }

  /** What it shows of an answer, once the user has written again. */
  String earlierAnswer(String text) {
    String whole = message(text);
    if (thoughtsEnd == null || !whole.contains(thoughtsEnd)) return whole;
    String rest = whole.substring(whole.lastIndexOf(thoughtsEnd) + thoughtsEnd.length());
    if (afterThoughts == Strip.SPACE) return trimmed(rest);
    if (afterThoughts == Strip.NEWLINES) return rest.replaceFirst("^\n+", "");
    return rest;
  }
}
