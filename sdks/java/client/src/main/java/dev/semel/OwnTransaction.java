package dev.semel;

import java.lang.System.Logger.Level;
import java.sql.Connection;
import java.sql.SQLException;
import javax.sql.DataSource;

/** A borrowed connection with a transaction on it. Closing rolls back whatever is not committed. */
final class OwnTransaction implements AutoCloseable {
  final Connection connection;
  private boolean autoCommit;

  OwnTransaction(DataSource database) throws SQLException {
    connection = database.getConnection();
    try {
      autoCommit = connection.getAutoCommit();
      connection.setAutoCommit(false);
    } catch (SQLException fault) {
      close();
      throw fault;
    }
  }

  /** A failure here means a broken connection, whose transaction the database rolls back. */
  @Override
  public void close() {
    try (connection) {
      connection.rollback();
      connection.setAutoCommit(autoCommit);
    } catch (SQLException broken) {
      Loop.LOG.log(Level.DEBUG, "A connection was given back broken", broken);
    }
  }
}
