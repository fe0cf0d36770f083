package dev.semel;

/** Semel gave no answer in time. */
public final class UnavailableException extends SemelException {
  private static final long serialVersionUID = 1;

  UnavailableException(String message) {
    super(message);
  }
}
