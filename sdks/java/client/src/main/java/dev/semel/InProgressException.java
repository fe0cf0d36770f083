package dev.semel;

import java.time.Duration;

/** Another attempt owns the key. */
public final class InProgressException extends SemelException {
  private static final long serialVersionUID = 1;
  private final Duration retryAfter;

  InProgressException(String message, Duration retryAfter) {
    super(message);
    this.retryAfter = retryAfter;
  }

  /** When to ask again. */
  public Duration retryAfter() {
    return retryAfter;
  }
}
