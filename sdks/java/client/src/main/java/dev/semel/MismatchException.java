package dev.semel;

/** The key was first used with another payload. */
public final class MismatchException extends SemelException {
  private static final long serialVersionUID = 1;

  MismatchException(String message) {
    super(message);
  }
}
