package dev.semel;

import io.grpc.Status;
import java.util.Objects;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Why an operation got no reply: a gRPC status, with Semel's reason if it gave one. */
record Refusal(Status.Code code, String reason, String message) {
  static final Refusal TIMED_OUT =
      new Refusal(Status.Code.DEADLINE_EXCEEDED, "", "the replica did not answer");
  static final Refusal STREAM_OVER = unavailable("the replica ended the stream");
  private static final Pattern LEADING_REASON = Pattern.compile("^([A-Z_]+): ");

  static Refusal unavailable(String message) {
    return new Refusal(Status.Code.UNAVAILABLE, "", message);
  }

  static Refusal of(dev.semel.v1.Error error) {
    return new Refusal(
        Status.fromCodeValue(error.getCode()).getCode(), error.getReason(), error.getMessage());
  }

  static Refusal of(Status status) {
    String message = Objects.requireNonNullElse(status.getDescription(), status.getCode().name());
    Matcher reason = LEADING_REASON.matcher(message);
    String cause = status.getCause() == null ? "" : ": " + status.getCause().getMessage();
    return new Refusal(status.getCode(), reason.find() ? reason.group(1) : "", message + cause);
  }

  /** gRPC sheds load as CANCELLED, and reports a broken stream as INTERNAL or UNKNOWN. */
  boolean isTransient() {
    return switch (code) {
      case UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, CANCELLED, INTERNAL, UNKNOWN -> true;
      default -> false;
    };
  }

  boolean isLeaseLost() {
    return reason.equals("LEASE_LOST") || reason.equals("ALREADY_FINISHED");
  }

  /** A token or a namespace that is refused may be back after the server's next reload. */
  boolean isLastWord() {
    return isLeaseLost() || code == Status.Code.INVALID_ARGUMENT;
  }

  SemelException exception() {
    if (isLeaseLost()) {
      return new LeaseLostException(message);
    }
    if (reason.equals("UNKNOWN_NAMESPACE")) {
      return new UnknownNamespaceException(message);
    }
    return switch (code) {
      case INVALID_ARGUMENT -> new InvalidArgumentException(message);
      case UNAUTHENTICATED, PERMISSION_DENIED -> new AuthException(message);
      default -> isTransient() ? new UnavailableException(message) : new SemelException(message);
    };
  }
}
