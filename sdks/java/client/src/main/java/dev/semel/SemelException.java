package dev.semel;

/** The base of Semel's own errors. Each means the same as its namesake in the other clients. */
public class SemelException extends RuntimeException {
  private static final long serialVersionUID = 1;

  SemelException(String message) {
    super(message);
  }

  SemelException(String message, Throwable cause) {
    super(message, cause);
  }
}
