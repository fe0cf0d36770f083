package dev.semel.spring;

import dev.semel.Execution;
import dev.semel.Receipt;
import java.sql.Connection;
import javax.sql.DataSource;
import org.aopalliance.intercept.MethodInvocation;
import org.springframework.jdbc.datasource.ConnectionHolder;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/** A call whose receipt joins the transaction that its method runs in. */
final class CallWithReceipt extends ProtectedCall {
  private final Receipt<Object> receipt;
  private final DataSource database;

  /** Why the receipt could not be written. The transaction must then not commit. */
  private RuntimeException unwritten;

  CallWithReceipt(Execution<Object> execution, DataSource database) {
    super(execution);
    this.database = database;
    receipt = new Receipt<>(execution, database);
  }

  @Override
  boolean claim() {
    return receipt.claim(connection());
  }

  @Override
  Object replay() {
    return receipt.replay();
  }

  @Override
  Object invoke(MethodInvocation invocation) throws Throwable {
    receipt.begin(run.open ? connection() : null);
    unwritten = null;
    Object value = runMethod(invocation);
    try {
      receipt.write(connection(), value);
    } catch (RuntimeException fault) {
      unwritten = fault;
      throw fault;
    }
    run.returned = true;
    return value;
  }

  /** Spring commits after a checked exception, and after any that `noRollbackFor` names. */
  @Override
  boolean prepareCommit(boolean callersTransaction) {
    if (unwritten != null) {
      throw unwritten;
    }
    if (run.error != null) {
      receipt.writeError(connection(), run.error);
      return true;
    }
    return run.returned && (!callersTransaction || receipt.stands(connection()));
  }

  @Override
  Object end(Object value, Throwable error) throws Throwable {
    if (!run.undone) {
      receipt.committed();
    } else if (connection() != null) {
      // The caller's own transaction holds a connection, and the pool may have no other.
      endLater();
    } else if (receipt.rolledBack(
        error == null ? new IllegalStateException("rolled back") : error)) {
      return receipt.replay();
    }
    if (error != null) {
      throw error;
    }
    return value;
  }

  @Override
  void endLater() {
    if (run.undone) {
      receipt.rolledBackUnchecked();
    } else {
      receipt.committed();
    }
  }

  @Override
  boolean errorAwaitsTransaction() {
    return true;
  }

  /** The connection of this thread's transaction on the receipts' database, or null. */
  private Connection connection() {
    boolean open = TransactionSynchronizationManager.isActualTransactionActive();
    return open
            && TransactionSynchronizationManager.getResource(database)
                instanceof ConnectionHolder holder
        ? holder.getConnection()
        : null;
  }
}
