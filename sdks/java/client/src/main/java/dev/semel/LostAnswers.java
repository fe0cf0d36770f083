package dev.semel;

import java.io.EOFException;
import java.io.InterruptedIOException;
import java.net.SocketException;
import java.sql.SQLRecoverableException;
import java.sql.SQLTimeoutException;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Set;
import java.util.concurrent.TimeoutException;

/** Recognises timeouts and broken connections, after which the other side may have acted. */
final class LostAnswers {
  private static final List<Class<?>> KINDS =
      List.of(
          InterruptedIOException.class,
          TimeoutException.class,
          SQLTimeoutException.class,
          SQLRecoverableException.class,
          EOFException.class);

  private LostAnswers() {}

  /** Whether an error is, or was caused by, one of those that `retryOn` does not itself name. */
  static boolean hasUnlisted(Throwable error, Request request) {
    Set<Throwable> seen = Collections.newSetFromMap(new IdentityHashMap<>());
    for (Throwable layer = error; layer != null && seen.add(layer); layer = layer.getCause()) {
      Class<?> own = layer.getClass();
      if (isOne(own)) {
        return request.retryOn.stream()
            .noneMatch(kind -> isOne(kind) && kind.isAssignableFrom(own));
      }
    }
    return false;
  }

  // A reset is a plain SocketException. Its subclasses say that no connection was made.
  private static boolean isOne(Class<?> type) {
    return type == SocketException.class
        // This goes by name, since a runtime may be linked without the module java.net.http.
        || type.getName().matches("java\\.net\\.http\\.Http(Connect)?TimeoutException")
        || KINDS.stream().anyMatch(kind -> kind.isAssignableFrom(type));
  }
}
