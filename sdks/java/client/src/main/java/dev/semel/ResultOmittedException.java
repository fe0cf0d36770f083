package dev.semel;

/** The operation has finished, but its result was not stored or cannot be rebuilt. */
public final class ResultOmittedException extends SemelException {
  private static final long serialVersionUID = 1;

  ResultOmittedException(String message) {
    super(message);
  }
}
