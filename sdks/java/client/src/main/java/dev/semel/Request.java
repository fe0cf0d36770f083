package dev.semel;

import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;

/** Says which key to claim, and how. */
public final class Request {
  private static final Duration LONGEST_WAIT = Duration.ofSeconds(60);
  private static final Pattern LABEL_NAME = Pattern.compile("(?!semel\\.)[A-Za-z0-9_.-]{1,64}");

  final String operation;
  final String scope;
  final String key;
  final OnUnknown onUnknown;
  final Duration lease;
  final Duration wait;
  final Duration retention;
  final Map<String, String> labels;
  final List<Class<? extends Exception>> finalOn;
  final List<Class<? extends Exception>> retryOn;
  private final Digest digest;

  private interface Digest {
    String of(Json json) throws IOException;
  }

  private Request(Builder builder) {
    operation = builder.operation;
    scope = builder.scope;
    key = builder.key;
    digest = builder.digest;
    onUnknown = builder.onUnknown;
    lease = builder.lease;
    wait = builder.wait == null ? defaultWait(lease) : builder.wait;
    retention = builder.retention;
    labels = Map.copyOf(builder.labels);
    finalOn = List.copyOf(builder.finalOn);
    retryOn = List.copyOf(builder.retryOn);
  }

  /** Starts a request. The operation names the work, such as "charge". */
  public static Builder builder(String operation) {
    return new Builder(operation);
  }

  String fingerprint(Json json) {
    try {
      return digest.of(json);
    } catch (IOException unfit) {
      throw new InvalidArgumentException(
          "the payload cannot be fingerprinted: " + unfit.getMessage());
    }
  }

  /** Outlasts one lease, so that a duplicate takes over from an owner that has died. */
  private static Duration defaultWait(Duration lease) {
    return lease == null
        ? LONGEST_WAIT
        : Duration.ofSeconds(
            Math.min(Math.max(lease.toSeconds() + 5, 10), LONGEST_WAIT.toSeconds()));
  }

  /** A request that is too large would end the stream for every other caller. */
  static String checked(String what, String text, int least, int most) {
    int length = text == null ? -1 : text.codePointCount(0, text.length());
    if (length < least || length > most || !Fingerprint.isUnicode(text)) {
      throw new InvalidArgumentException(
          what + " must be " + least + " to " + most + " characters of Unicode");
    }
    return text;
  }

  /** The scope, the key and a payload are required. */
  public static final class Builder {
    private final String operation;
    private final Map<String, String> labels = new HashMap<>();
    private final List<Class<? extends Exception>> finalOn = new ArrayList<>();
    private final List<Class<? extends Exception>> retryOn = new ArrayList<>();
    private String scope;
    private String key;
    private Digest digest;
    private OnUnknown onUnknown;
    private Duration lease;
    private Duration wait;
    private Duration retention;

    private Builder(String operation) {
      this.operation = operation;
    }

    /** The account, from your own authentication, or "" if keys are unique across all accounts. */
    public Builder scope(String account) {
      scope = account;
      return this;
    }

    /** The idempotency key: 1 to 255 characters. */
    public Builder key(String key) {
      this.key = key;
      return this;
    }

    /** What a retry must repeat. Only the fingerprint of its JSON leaves the process. */
    public Builder payload(Object payload) {
      digest = json -> json.fingerprint(payload);
      return this;
    }

    /** The payload as JSON text, in any spelling. */
    public Builder jsonPayload(String text) {
      digest = json -> Fingerprint.of(text);
      return this;
    }

    /** A digest of your own, in place of a payload. */
    public Builder fingerprint(String fingerprint) {
      digest = json -> checked("the fingerprint", fingerprint, 1, 255);
      return this;
    }

    /** Required, unless a receipt or a reconciler says what happened. */
    public Builder onUnknown(OnUnknown onUnknown) {
      this.onUnknown = onUnknown;
      return this;
    }

    /** How long the key stays taken if this process dies. By default, the namespace's lease. */
    public Builder lease(Duration lease) {
      this.lease = lease;
      return this;
    }

    /**
     * How long to wait for another attempt to end: 60 s at most. By default it outlasts a lease.
     */
    public Builder waitUpTo(Duration wait) {
      this.wait = wait;
      return this;
    }

    /** How long the result replays, if longer than the namespace's retention. */
    public Builder retention(Duration retention) {
      this.retention = retention;
      return this;
    }

    /** Tells an operator or a reconciler what the key is for. There may be 8. */
    public Builder label(String name, String value) {
      if (name == null || !LABEL_NAME.matcher(name).matches()) {
        throw new InvalidArgumentException(
            "a label's name is 1 to 64 of A-Z, a-z, 0-9, _, - and ., and does not start with \"semel.\"");
      }
      if (checked("the label " + name, value, 0, 256).chars().anyMatch(Character::isISOControl)) {
        throw new InvalidArgumentException("the label " + name + " has a control character");
      }
      labels.put(name, value);
      return this;
    }

    /** An error of this class is the operation's answer, and replays. */
    public Builder finalOn(Class<? extends Exception> kind) {
      finalOn.add(kind);
      return this;
    }

    /** An error of this class means that nothing happened, so a retry runs the work. */
    public Builder retryOn(Class<? extends Exception> kind) {
      retryOn.add(kind);
      return this;
    }

    public Request build() {
      if (scope == null) {
        throw new InvalidArgumentException(
            "a scope is required: give the account, so that one cannot replay another's result, or \"\" if keys are unique across all accounts");
      }
      checked("the operation", operation, 1, 512);
      checked("the scope", scope, 0, 512);
      checked("the key", key, 1, 255);
      if (digest == null) {
        throw new InvalidArgumentException("give a payload or a fingerprint");
      }
      if (wait != null && (wait.isNegative() || wait.compareTo(LONGEST_WAIT) > 0)) {
        throw new InvalidArgumentException("the wait must be 0 to 60 s");
      }
      if (labels.size() > 8) {
        throw new InvalidArgumentException("there may be 8 labels at most");
      }
      if (!Collections.disjoint(finalOn, retryOn)) {
        throw new InvalidArgumentException("a class cannot be in both finalOn and retryOn");
      }
      return new Request(this);
    }
  }
}
