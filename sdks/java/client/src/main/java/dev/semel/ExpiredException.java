package dev.semel;

/** The key was used, and its result is no longer kept. */
public final class ExpiredException extends SemelException {
  private static final long serialVersionUID = 1;

  ExpiredException(String message) {
    super(message);
  }
}
