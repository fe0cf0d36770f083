package dev.semel;

/** The server has no such namespace. */
public final class UnknownNamespaceException extends SemelException {
  private static final long serialVersionUID = 1;

  UnknownNamespaceException(String message) {
    super(message);
  }
}
