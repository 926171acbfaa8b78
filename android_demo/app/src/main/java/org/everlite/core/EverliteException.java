package org.everlite.core;

/** Anything that a user can cause. The message gives the cause, then the remedy. */
public final class EverliteException extends RuntimeException {
  private static final long serialVersionUID = 1;

  public EverliteException(String message) {
    super(message);
  }
}
