package dev.semel;

/** The token is missing or unknown, or lacks the namespace or the role. */
public final class AuthException extends SemelException {
  private static final long serialVersionUID = 1;

  AuthException(String message) {
    super(message);
  }
}
