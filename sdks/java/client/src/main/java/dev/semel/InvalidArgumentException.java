package dev.semel;

/** An input or a setting is malformed or over its limit. */
public final class InvalidArgumentException extends SemelException {
  private static final long serialVersionUID = 1;

  InvalidArgumentException(String message) {
    super(message);
  }
}
