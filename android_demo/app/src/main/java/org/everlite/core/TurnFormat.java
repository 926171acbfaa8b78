package org.everlite.core;

/** The chat template as plain strings. The export records them, since Java has no Jinja. */
final class TurnFormat {
  final String beforeFirst, beforeLater, after; // around each of the user's messages
  final boolean trim;

  TurnFormat(Json turns) {
    if (turns.isNull()) {
      throw new EverliteException("This model has no chat template that plain prefixes can express, so it cannot chat here.");
    }
    String prefix = turns.get("user").get("prefix").text();
    beforeFirst = turns.get("start").text() + turns.get("default_system").text() + prefix;
    beforeLater = turns.get("assistant").get("suffix").text() + prefix;
    after = turns.get("user").get("suffix").text() + turns.get("answer").text();
    trim = turns.get("trim").flag();
  }
}
