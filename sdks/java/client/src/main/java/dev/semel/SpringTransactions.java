package dev.semel;

import java.lang.reflect.Method;

/**
 * Sees whether the calling thread is inside a Spring transaction. It uses reflection, so that it
 * works for a client that the starter did not make, and needs no Spring where there is none.
 */
final class SpringTransactions {
  private static final Method ACTIVE = find("isActualTransactionActive");
  private static final Method READ_ONLY = find("isCurrentTransactionReadOnly");

  private SpringTransactions() {}

  /** Throws inside a transaction that could roll back the work's writes after its result. */
  static void refuseIfOpen() {
    if (holds(ACTIVE) && !holds(READ_ONLY)) {
      throw new InvalidArgumentException(
          "once would store its result before the Spring transaction around it commits: use @Idempotent, or call once outside the transaction");
    }
  }

  private static boolean holds(Method question) {
    try {
      return question != null && (Boolean) question.invoke(null);
    } catch (ReflectiveOperationException unanswered) {
      throw new IllegalStateException(unanswered);
    }
  }

  private static Method find(String name) {
    try {
      return Class.forName(
              "org.springframework.transaction.support.TransactionSynchronizationManager")
          .getMethod(name);
    } catch (ReflectiveOperationException noSpring) {
      return null;
    }
  }
}
