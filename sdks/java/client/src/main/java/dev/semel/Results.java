package dev.semel;

import com.fasterxml.jackson.databind.JavaType;
import com.google.protobuf.ByteString;
import dev.semel.v1.FailRequest;
import dev.semel.v1.FailureKind;
import dev.semel.v1.Header;
import dev.semel.v1.Result;
import java.io.IOException;
import java.lang.System.Logger.Level;
import java.lang.reflect.Constructor;
import java.lang.reflect.Type;
import java.util.Arrays;
import java.util.Map;
import java.util.Objects;

/**
 * One call's result or final error in its stored form. docs/reference/client-formats.md specifies
 * it.
 */
final class Results<T> {
  private static final String FORMAT_HEADER = "semel-format";
  private static final String ERROR_FORMAT = "error/1";
  private static final int MOST_BYTES = 1 << 20;
  private static final ByteString NULL = ByteString.copyFromUtf8("null");

  private record ErrorBody(String type, String message, Map<String, Object> data) {}

  private final Json json;
  private final JavaType type;
  private final Name name;
  private final Request request;

  Results(Json json, Type type, Name name, Request request) {
    this.json = json;
    this.type = json.type(type);
    this.name = name;
    this.request = request;
  }

  /** Never fails: the work has run, and must be recorded as finished whatever it returned. */
  Result store(T value) {
    try {
      ByteString body = isNothing() ? NULL : ByteString.copyFrom(json.writeExactly(value, type));
      if (body.size() > MOST_BYTES) {
        throw new IOException("it takes more than 1 MiB");
      }
      return Result.newBuilder().setBody(body).build();
    } catch (IOException | RuntimeException | StackOverflowError | LinkageError lost) {
      Loop.LOG.log(
          Level.WARNING,
          "Retries of "
              + name
              + " will get ResultOmittedException, since its result cannot be stored: "
              + lost.getMessage());
      return Result.newBuilder().setOmitted(true).build();
    }
  }

  /**
   * Says what an error of the work means. Only its class is noted, since messages hold user data.
   */
  FailRequest.Builder classify(Throwable error) {
    FailRequest.Builder failure =
        FailRequest.newBuilder()
            .setKind(FailureKind.FAILURE_KIND_UNKNOWN)
            .setMessage(truncate(error.getClass().getName(), 255));
    if (error instanceof FinalException last) {
      if (!last.used.getAndSet(true)) {
        failure
            .setKind(FailureKind.FAILURE_KIND_FINAL)
            .setResult(storeError(last.typeName(), last.getMessage(), last.data()));
      }
    } else if (error instanceof RetryableException harmless) {
      if (!harmless.used.getAndSet(true)) {
        failure.setKind(FailureKind.FAILURE_KIND_RETRYABLE);
      }
    } else {
      for (Class<?> kind = error.getClass(); kind != null; kind = kind.getSuperclass()) {
        if (request.finalOn.contains(kind)) {
          String message = Objects.requireNonNullElse(error.getMessage(), "");
          return failure
              .setKind(FailureKind.FAILURE_KIND_FINAL)
              .setResult(storeError(error.getClass().getSimpleName(), message, Map.of()));
        }
        if (request.retryOn.contains(kind)) {
          boolean inDoubt = kind != error.getClass() && LostAnswers.hasUnlisted(error, request);
          return inDoubt ? failure : failure.setKind(FailureKind.FAILURE_KIND_RETRYABLE);
        }
      }
    }
    return failure;
  }

  /** Returns the first call's value, or throws its final error. */
  T replay(Result result) {
    String format =
        result.getHeadersList().stream()
            .filter(header -> header.getName().equals(FORMAT_HEADER))
            .map(Header::getValue)
            .findFirst()
            .orElse("");
    if (result.getOmitted()) {
      throw new ResultOmittedException(
          name
              + (result.getFailed()
                  ? " has failed, but its error"
                  : " has finished, but its result")
              + " is not kept");
    }
    if (result.getFailed()) {
      throw Results.<RuntimeException>undeclared(rebuild(readError(format, result)));
    }
    if (isNothing()) {
      return null;
    }
    if (!format.isEmpty()) {
      throw new ResultOmittedException(
          name
              + " has finished, but this client cannot read the format "
              + Fingerprint.quote(format));
    }
    try {
      return json.read((result.getBody().isEmpty() ? NULL : result.getBody()).toByteArray(), type);
    } catch (IOException misfit) {
      var omitted =
          new ResultOmittedException(
              name + " has finished, but its result is not a " + type.toCanonical());
      omitted.initCause(misfit);
      throw omitted;
    }
  }

  private boolean isNothing() {
    return type.hasRawClass(void.class) || type.hasRawClass(Void.class);
  }

  /** Keeps the type and the message even when the data cannot be kept. */
  private Result storeError(String typeName, String message, Map<String, Object> data) {
    try {
      byte[] body =
          json.write(new ErrorBody(truncate(typeName, 255), truncate(message, 10_000), data));
      if (body.length + FORMAT_HEADER.length() + ERROR_FORMAT.length() > MOST_BYTES) {
        throw new IOException("it takes more than 1 MiB");
      }
      return Result.newBuilder()
          .setFailed(true)
          .addHeaders(Header.newBuilder().setName(FORMAT_HEADER).setValue(ERROR_FORMAT))
          .setBody(ByteString.copyFrom(body))
          .build();
    } catch (IOException lost) {
      Loop.LOG.log(
          Level.WARNING,
          "The final error of " + name + " is stored without its data: " + lost.getMessage());
      return data.isEmpty()
          ? Result.newBuilder().setFailed(true).setOmitted(true).build()
          : storeError(typeName, message, Map.of());
    }
  }

  private ErrorBody readError(String format, Result result) {
    // An operator or a plain stub may have stored any text.
    ErrorBody text =
        new ErrorBody("Error", result.getBody().toStringUtf8(), Map.of("code", result.getCode()));
    try {
      return format.equals(ERROR_FORMAT)
          ? Objects.requireNonNullElse(
              json.read(result.getBody().toByteArray(), json.type(ErrorBody.class)), text)
          : text;
    } catch (IOException malformed) {
      return text;
    }
  }

  /** Gives the work's own class if `finalOn` names it and its message is all that it holds. */
  private Exception rebuild(ErrorBody error) {
    StoredException stored = new StoredException(error.type(), error.message(), error.data());
    for (Class<? extends Exception> kind : request.finalOn) {
      if (kind.getSimpleName().equals(error.type()) && !hasFields(kind)) {
        try {
          Constructor<? extends Exception> constructor = kind.getDeclaredConstructor(String.class);
          constructor.trySetAccessible();
          Exception own = constructor.newInstance(stored.getMessage());
          return stored.getMessage().equals(own.getMessage()) ? own : stored;
        } catch (ReflectiveOperationException unfit) {
          return stored;
        }
      }
    }
    return stored;
  }

  private static boolean hasFields(Class<?> kind) {
    return kind != Throwable.class
        && (Arrays.stream(kind.getDeclaredFields()).anyMatch(HiddenFields::isState)
            || hasFields(kind.getSuperclass()));
  }

  /** A checked error here is one that the work throws, so its caller already expects it. */
  @SuppressWarnings("unchecked")
  private static <E extends Exception> E undeclared(Exception error) throws E {
    throw (E) error;
  }

  private static String truncate(String text, int characters) {
    return text.codePointCount(0, text.length()) <= characters
        ? text
        : text.substring(0, text.offsetByCodePoints(0, characters));
  }
}
