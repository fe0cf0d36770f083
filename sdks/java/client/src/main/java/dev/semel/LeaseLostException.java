package dev.semel;

/** This attempt no longer owns the key. */
public final class LeaseLostException extends SemelException {
  private static final long serialVersionUID = 1;

  LeaseLostException(String message) {
    super(message);
  }
}
