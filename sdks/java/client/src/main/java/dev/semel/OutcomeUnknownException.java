package dev.semel;

/** An earlier attempt may have acted, so the key is held. */
public final class OutcomeUnknownException extends SemelException {
  private static final long serialVersionUID = 1;

  OutcomeUnknownException(String message) {
    super(message);
  }
}
