package dev.semel;

/**
 * The work succeeded, but its result is not stored. If the cause is an {@link
 * UnavailableException}, recording goes on in the background.
 */
public final class UnrecordedException extends SemelException {
  private static final long serialVersionUID = 1;
  private final transient Object value;

  UnrecordedException(Object value, SemelException cause) {
    super("the work ran, but its result is not recorded: " + cause.getMessage(), cause);
    this.value = value;
  }

  /** What the work returned. */
  public Object value() {
    return value;
  }
}
