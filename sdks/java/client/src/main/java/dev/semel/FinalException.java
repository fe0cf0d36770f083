package dev.semel;

import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;

/** Thrown by the work when a failure is the operation's answer, such as a declined card. */
public class FinalException extends StoredException {
  private static final long serialVersionUID = 1;

  /** Set once this has ended an attempt. It then says nothing of the work around that one. */
  final AtomicBoolean used = new AtomicBoolean();

  public FinalException(String typeName, String message) {
    this(typeName, message, Map.of());
  }

  public FinalException(String typeName, String message, Map<String, ?> data) {
    super(typeName, message, data);
  }
}
