package dev.semel.spring;

import dev.semel.Execution;
import dev.semel.UnrecordedException;
import java.lang.System.Logger.Level;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import org.aopalliance.intercept.MethodInvocation;
import org.springframework.jdbc.datasource.ConnectionHolder;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * A call whose result is recorded after its transaction commits, and is in doubt if that rolls
 * back.
 */
final class CallWithoutReceipt extends ProtectedCall {
  private static final String ROLLED_BACK = "its transaction did not commit";

  CallWithoutReceipt(Execution<Object> execution) {
    super(execution);
  }

  @Override
  boolean claim() {
    return execution.claim();
  }

  @Override
  Object replay() {
    return execution.replay();
  }

  @Override
  Object invoke(MethodInvocation invocation) throws Throwable {
    MysqlSavepoints savepoints = new MysqlSavepoints();
    if (run.open) {
      savepoints.set();
    }
    Object value = runMethod(invocation);
    if (!savepoints.release()) {
      run.undone = true;
    }
    execution.returned(value);
    run.returned = true;
    return value;
  }

  /**
   * After any failed statement, PostgreSQL answers a commit by rolling back, and its driver says
   * nothing.
   */
  @Override
  boolean prepareCommit(boolean callersTransaction) {
    try {
      for (Object resource : TransactionSynchronizationManager.getResourceMap().values()) {
        if (run.returned && resource instanceof ConnectionHolder holder) {
          probe(holder.getConnection());
        }
      }
      return true;
    } catch (SQLException aborted) {
      return false;
    }
  }

  @Override
  Object end(Object value, Throwable error) throws Throwable {
    if (!run.returned) {
      execution.fail(error == null ? run.error : error);
    } else if (run.undone || run.open) {
      execution.doubt(ROLLED_BACK);
    } else if (error == null) {
      execution.returned(value); // The commit may have filled in an entity's id or version.
      execution.complete(value);
    } else { // It committed, and a listener failed afterwards.
      endLater();
    }
    if (error != null) {
      throw error;
    }
    return value;
  }

  @Override
  void endLater() {
    if (run.undone || !run.returned) {
      execution.doubt(ROLLED_BACK);
      return;
    }
    try {
      execution.complete(null);
    } catch (UnrecordedException unrecorded) {
      System.getLogger("dev.semel").log(Level.WARNING, unrecorded.getMessage());
    }
  }

  @Override
  boolean errorAwaitsTransaction() {
    return false;
  }

  private static void probe(Connection connection) throws SQLException {
    if (connection.getMetaData().getDatabaseProductName().equals("PostgreSQL")) {
      try (Statement statement = connection.createStatement()) {
        statement.execute("SELECT 1");
      }
    }
  }
}
