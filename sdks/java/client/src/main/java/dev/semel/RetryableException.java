package dev.semel;

import java.util.concurrent.atomic.AtomicBoolean;

/** Thrown by the work when nothing happened, so that a retry runs it again. */
public class RetryableException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** Set once this has ended an attempt. It then says nothing of the work around that one. */
  final AtomicBoolean used = new AtomicBoolean();

  public RetryableException(String message) {
    super(message);
  }

  public RetryableException(Throwable cause) {
    super(cause);
  }
}
