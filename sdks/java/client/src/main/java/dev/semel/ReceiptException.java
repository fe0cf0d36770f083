package dev.semel;

/** A receipt could not be read or written, or the work ended the transaction that it belongs to. */
public final class ReceiptException extends SemelException {
  private static final long serialVersionUID = 1;

  ReceiptException(String message, Throwable cause) {
    super(cause == null ? message : message + ": " + cause.getMessage(), cause);
  }
}
