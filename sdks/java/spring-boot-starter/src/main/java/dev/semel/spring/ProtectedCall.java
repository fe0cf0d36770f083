package dev.semel.spring;

import dev.semel.Execution;
import java.util.HashSet;
import java.util.Set;
import org.aopalliance.intercept.MethodInvocation;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * One call of an {@link Idempotent} method. It follows the transaction that the method runs in, if
 * any. The attempt ends when both the call and that transaction have, and the transaction outlasts
 * the call if it is the caller's.
 */
abstract class ProtectedCall {
  final Execution<Object> execution;

  /** Whether the method itself has been entered. */
  boolean began;

  /**
   * The method's latest run. Advice between the two interceptors, such as a retry, may make
   * several.
   */
  Run run = new Run();

  private boolean left;

  ProtectedCall(Execution<Object> execution) {
    this.execution = execution;
  }

  /** Returns true if the method may run, and false if there is a replay. */
  abstract boolean claim();

  abstract Object replay();

  /** Runs the method, inside its transaction. */
  abstract Object invoke(MethodInvocation invocation) throws Throwable;

  /** Returns false if the commit that is about to be sent will not keep the method's writes. */
  abstract boolean prepareCommit(boolean callersTransaction);

  /**
   * Ends the attempt after the method's own transaction, and gives the caller's answer. `error` may
   * be null.
   */
  abstract Object end(Object value, Throwable error) throws Throwable;

  /** Ends the attempt after the caller's transaction. The caller already has its answer. */
  abstract void endLater();

  /** Whether an error inside the caller's transaction must wait to see what becomes of that. */
  abstract boolean errorAwaitsTransaction();

  final Object aroundTransaction(MethodInvocation invocation) throws Throwable {
    // A repeat within one transaction would wait for a key that only its own commit can finish.
    if (TransactionSynchronizationManager.isSynchronizationActive()) {
      for (TransactionSynchronization other :
          TransactionSynchronizationManager.getSynchronizations()) {
        if (other instanceof Run earlier
            && earlier.returned
            && !earlier.undone
            && execution.repeats(earlier.execution())) {
          return earlier.execution().replay();
        }
      }
    }
    if (!claim()) {
      return replay();
    }
    Object value = null;
    Throwable error = null;
    try {
      value = invocation.proceed();
    } catch (Throwable thrown) {
      error = thrown;
    }
    if (!began) {
      execution.release("never started");
    } else if (run.open && (error == null || errorAwaitsTransaction())) {
      left = true;
    } else {
      return end(value, error);
    }
    if (error != null) {
      throw error;
    }
    return value;
  }

  final Object aroundMethod(MethodInvocation invocation) throws Throwable {
    run = new Run();
    if (TransactionSynchronizationManager.isActualTransactionActive()
        && TransactionSynchronizationManager.isSynchronizationActive()) {
      run.open = true;
      TransactionSynchronizationManager.registerSynchronization(run);
    }
    return invoke(invocation);
  }

  final Object runMethod(MethodInvocation invocation) throws Throwable {
    began = true;
    try {
      return CurrentAttempt.during(execution.attempt(), invocation);
    } catch (Throwable thrown) {
      run.error = thrown;
      throw thrown;
    }
  }

  /** What became of one run of the method, and of its transaction. */
  final class Run implements TransactionSynchronization {
    boolean returned;
    Throwable error;
    boolean open;

    /** The method's writes were rolled back, or may have been. */
    boolean undone;

    private final Set<Object> laterSavepoints = new HashSet<>();

    Execution<Object> execution() {
      return execution;
    }

    @Override
    public void savepoint(Object savepoint) {
      laterSavepoints.add(savepoint);
    }

    @Override
    public void savepointRollback(Object savepoint) {
      if (!laterSavepoints.contains(savepoint)) {
        undone = true;
        finish(); // The caller may try the key again in this transaction.
      }
    }

    @Override
    public void beforeCommit(boolean readOnly) {
      if (run == this && open && !undone) {
        undone = !prepareCommit(left);
      }
    }

    @Override
    public void afterCompletion(int status) {
      undone |= status != STATUS_COMMITTED;
      finish();
    }

    private void finish() {
      boolean wasOpen = open;
      open = false;
      if (wasOpen && left && run == this) {
        endLater();
      }
    }
  }
}
