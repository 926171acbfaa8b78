package org.everlite.core;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** A JSON value that knows its own path, for error messages. Android's parser is not in the JDK. */
final class Json {
  private static final int MAX_DEPTH = 32;

  private final String path;
  private final Object value; // a Map, List, String, Double, Boolean or null

  private Json(String path, Object value) {
    this.path = path;
    this.value = value;
  }

  static Json parse(String name, String text) {
    Parser parser = new Parser(name, text);
    Json result = parser.value(name, 0);
    if (parser.peek() != 0 || parser.at < text.length()) throw parser.broken();
    return result;
  }

  EverliteException wrong() {
    return new EverliteException("The bundle is damaged: " + path + " is missing or wrong. Export it again.");
  }

  @SuppressWarnings("unchecked")
  private <T> T as(Class<?> kind) {
    if (!kind.isInstance(value)) throw wrong();
    return (T) value;
  }

  boolean isNull() {
    return value == null;
  }

  Map<String, Json> fields() {
    return as(Map.class);
  }

  Json get(String key) {
    return fields().containsKey(key) ? fields().get(key) : new Json(path + "." + key, null);
  }

  List<Json> items() {
    return as(List.class);
  }

  String text() {
    return as(String.class);
  }

  boolean flag() {
    return this.<Boolean>as(Boolean.class);
  }

  double number(double least, double most) {
    double number = this.<Double>as(Double.class);
    if (!(number >= least && number <= most)) throw wrong();
    return number;
  }

  int integer(int least, int most) {
    double number = number(least, most);
    if (number != Math.rint(number)) throw wrong();
    return (int) number;
  }

  private static final class Parser {
    private final String name;
    private final String text;
    private int at;

    Parser(String name, String text) {
      this.name = name;
      this.text = text;
      at = text.startsWith("\ufeff") ? 1 : 0;
    }

    EverliteException broken() {
      return new EverliteException("The bundle is damaged: " + name + " is not valid JSON. Copy it again.");
    }

    /** The next character that is not white space, or zero at the end. */
    char peek() {
      while (at < text.length() && " \t\r\n".indexOf(text.charAt(at)) >= 0) at++;
      return at < text.length() ? text.charAt(at) : 0;
    }

    private char next() {
      if (at == text.length()) throw broken();
      return text.charAt(at++);
    }

    private boolean take(String word) {
      peek();
      boolean found = text.startsWith(word, at);
      if (found) at += word.length();
      return found;
    }

    private void require(String word) {
      if (!take(word)) throw broken();
    }

    Json value(String path, int depth) {
      if (depth > MAX_DEPTH) throw broken();
      if (take("{")) {
        Map<String, Json> fields = new LinkedHashMap<>();
        while (!take("}")) {
          if (!fields.isEmpty()) require(",");
          String key = string();
          require(":");
          fields.put(key, value(path + "." + key.substring(0, Math.min(key.length(), 40)), depth + 1));
        }
        return new Json(path, fields);
      }
      if (take("[")) {
        List<Json> items = new ArrayList<>();
        while (!take("]")) {
          if (!items.isEmpty()) require(",");
          items.add(value(path, depth + 1));
        }
        return new Json(path, items);
      }
      if (take("null")) return new Json(path, null);
      if (take("true")) return new Json(path, true);
      if (take("false")) return new Json(path, false);
      return new Json(path, peek() == '"' ? string() : number());
    }

    private Double number() {
      int start = at;
      while (at < text.length() && "0123456789+-.eE".indexOf(text.charAt(at)) >= 0) at++;
      try {
        return Double.valueOf(text.substring(start, at));
      } catch (NumberFormatException error) {
        throw broken();
      }
    }

    private String string() {
      require("\"");
      StringBuilder result = new StringBuilder();
      for (char c = next(); c != '"'; c = next()) result.append(c == '\\' ? escaped() : c);
      return result.toString();
    }

    private char escaped() {
      char kind = next();
      int index = "\"\\/bfnrt".indexOf(kind);
      if (index >= 0) return "\"\\/\b\f\n\r\t".charAt(index);
      int code = 0;
      for (int i = 0; i < 4; i++) {
        int digit = Character.digit(next(), 16);
        if (kind != 'u' || digit < 0) throw broken();
        code = code * 16 + digit;
      }
      return (char) code;
    }
  }
}
