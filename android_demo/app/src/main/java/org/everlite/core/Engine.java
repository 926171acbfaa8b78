package org.everlite.core;

/** A model that is compiled for one device. */
interface Engine extends AutoCloseable {
  /** It has read nothing. Close it before asking for another, and before closing the engine. */
  Backend newBackend(Rule rule);

  @Override
  void close();
}
