package dev.semel.spring;

import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.atomic.AtomicLong;
import org.springframework.jdbc.datasource.ConnectionHolder;
import org.springframework.jdbc.datasource.ConnectionProxy;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * Shows whether MySQL rolled a transaction back while a method ran. It does so for a deadlock, and
 * if the method swallows that error, the commit succeeds with none of its earlier writes. The
 * rollback also discards savepoints, so one that is set before the method is then missing.
 */
final class MysqlSavepoints {
  private static final Set<String> PRODUCTS = Set.of("MySQL", "MariaDB");
  private static final int NO_SUCH_SAVEPOINT = 1305;
  private static final AtomicLong COUNT = new AtomicLong();

  private final String name = "semel_" + COUNT.incrementAndGet();
  private final List<Connection> connections = new ArrayList<>();

  /** Sets a savepoint in each MySQL transaction of this thread. */
  void set() {
    for (Object resource : TransactionSynchronizationManager.getResourceMap().values()) {
      // A lazy proxy would have to connect, before the method has chosen its database.
      if (resource instanceof ConnectionHolder holder
          && !(holder.getConnection() instanceof ConnectionProxy)) {
        setOn(holder.getConnection());
      }
    }
  }

  /** Releases them, and returns false if one was missing. */
  boolean release() {
    boolean intact = true;
    for (Connection connection : connections) {
      try {
        // As SQL, since some versions of MySQL's driver send nothing for releaseSavepoint.
        execute(connection, "RELEASE SAVEPOINT " + name);
      } catch (SQLException fault) {
        intact &= fault.getErrorCode() != NO_SUCH_SAVEPOINT;
      }
    }
    return intact;
  }

  private void setOn(Connection connection) {
    try {
      if (PRODUCTS.contains(connection.getMetaData().getDatabaseProductName())
          && !connection.getAutoCommit()) {
        execute(connection, "SAVEPOINT " + name);
        connections.add(connection);
      }
    } catch (SQLException unusable) {
      // The database has no savepoints, or the method will meet the same fault.
    }
  }

  private static void execute(Connection connection, String sql) throws SQLException {
    try (Statement statement = connection.createStatement()) {
      statement.execute(sql);
    }
  }
}
