package dev.semel.spring;

import dev.semel.Attempt;
import org.aopalliance.intercept.MethodInvocation;

/** Gives an {@link Idempotent} method its attempt, for downstream keys and checkpoints. */
public final class CurrentAttempt {
  private static final ThreadLocal<Attempt> CURRENT = new ThreadLocal<>();

  private CurrentAttempt() {}

  /** The attempt of the innermost protected method that this thread is running. */
  public static Attempt get() {
    Attempt attempt = CURRENT.get();
    if (attempt == null) {
      throw new IllegalStateException(
          "this thread is not running an @Idempotent method that was called through Spring");
    }
    return attempt;
  }

  static Object during(Attempt attempt, MethodInvocation invocation) throws Throwable {
    Attempt outer = CURRENT.get();
    CURRENT.set(attempt);
    try {
      return invocation.proceed();
    } finally {
      CURRENT.set(outer);
    }
  }
}
