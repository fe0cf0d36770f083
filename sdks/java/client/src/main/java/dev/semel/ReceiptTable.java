package dev.semel;

import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.List;
import javax.sql.DataSource;

/** One database's statements for the table of receipts, which every language shares. */
enum ReceiptTable {
  POSTGRES(
      "SELECT to_regclass('semel_receipts') IS NOT NULL",
      // Semel is told of the receipt's commit, so the insert makes that commit durable.
      """
      INSERT INTO semel_receipts (id, namespace, scope, key, fingerprint, version, result)
      SELECT ?, ?, ?, ?, ?, ?, ?
      WHERE set_config('synchronous_commit',
        replace(current_setting('synchronous_commit'), 'off', 'on'), true) IS NOT NULL
      ON CONFLICT (id) DO NOTHING""",
      "SELECT pg_advisory_xact_lock(hashtext('semel_receipts'))",
      """
      CREATE TABLE IF NOT EXISTS semel_receipts (
        id          bytea PRIMARY KEY,
        namespace   text NOT NULL,
        scope       text NOT NULL,
        key         text NOT NULL,
        fingerprint text NOT NULL,
        version     smallint NOT NULL,
        result      bytea NOT NULL,
        created_at  timestamptz NOT NULL DEFAULT clock_timestamp()
      )""",
      "CREATE INDEX IF NOT EXISTS semel_receipts_by_age ON semel_receipts (namespace, created_at)"),
  MYSQL(
      """
      SELECT count(*) > 0 FROM information_schema.tables
      WHERE table_schema = DATABASE() AND table_name = 'semel_receipts'""",
      """
      INSERT IGNORE INTO semel_receipts
        (id, namespace, scope, `key`, fingerprint, version, result, created_at)
      VALUES (?, ?, ?, ?, ?, ?, ?, UTC_TIMESTAMP(6))""",
      """
      CREATE TABLE IF NOT EXISTS semel_receipts (
        id          binary(32) PRIMARY KEY,
        namespace   varchar(255) NOT NULL,
        scope       text NOT NULL,
        `key`       text NOT NULL,
        fingerprint text NOT NULL,
        version     smallint NOT NULL,
        result      mediumblob NOT NULL,
        created_at  datetime(6) NOT NULL,
        INDEX semel_receipts_by_age (namespace, created_at)
      ) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin""");

  /** A receipt of this version holds a result. */
  static final int FINISHED = 1;

  /** One of this version says that writes have committed, and has no result. */
  static final int PENDING = 2;

  record Row(String fingerprint, int version, byte[] result) {}

  interface Steps<R> {
    R run(Connection connection) throws SQLException;
  }

  private final String exists;
  private final String insert;
  private final List<String> create;

  ReceiptTable(String exists, String insert, String... create) {
    this.exists = exists;
    this.insert = insert;
    this.create = List.of(create);
  }

  static ReceiptTable of(Connection connection) throws SQLException {
    String product = connection.getMetaData().getDatabaseProductName();
    return switch (product) {
      case "PostgreSQL" -> POSTGRES;
      case "MySQL", "MariaDB" -> MYSQL;
      default ->
          throw new SQLException("receipts need PostgreSQL, MySQL or MariaDB, not " + product);
    };
  }

  /** Runs the steps in a transaction of their own, which is rolled back unless they commit it. */
  static <R> R apart(DataSource database, Steps<R> steps) throws SQLException {
    try (OwnTransaction transaction = new OwnTransaction(database)) {
      return steps.run(transaction.connection);
    }
  }

  static void create(DataSource database) throws SQLException {
    apart(
        database,
        connection -> {
          ReceiptTable table = of(connection);
          // Making an index would block the table's writers even when the index is there.
          if (!ask(connection, table.exists)) {
            for (String sql : table.create) {
              try (PreparedStatement statement = prepare(connection, sql)) {
                statement.execute();
              }
            }
            connection.commit();
          }
          return null;
        });
  }

  static Row read(Connection connection, byte[] id) throws SQLException {
    try (PreparedStatement query =
            prepare(
                connection,
                "SELECT fingerprint, version, result FROM semel_receipts WHERE id = ?",
                id);
        ResultSet rows = query.executeQuery()) {
      return rows.next() ? new Row(rows.getString(1), rows.getInt(2), rows.getBytes(3)) : null;
    }
  }

  /**
   * Waits for any open transaction that has inserted the same id, and returns false if that won.
   */
  static boolean insert(Connection connection, byte[] id, Name name, Row row) throws SQLException {
    return change(
        connection,
        of(connection).insert,
        id,
        name.namespace(),
        name.scope(),
        name.key(),
        row.fingerprint(),
        row.version(),
        row.result());
  }

  static boolean delete(Connection connection, byte[] id) throws SQLException {
    return change(connection, "DELETE FROM semel_receipts WHERE id = ?", id);
  }

  static long transactionId(Connection connection) throws SQLException {
    try (PreparedStatement query = prepare(connection, "SELECT txid_current()");
        ResultSet rows = query.executeQuery()) {
      rows.next();
      return rows.getLong(1);
    }
  }

  static boolean hasCommitted(Connection connection, long transactionId) throws SQLException {
    return ask(connection, "SELECT txid_status(?) IS NOT DISTINCT FROM 'committed'", transactionId);
  }

  private static boolean ask(Connection connection, String sql, Object... values)
      throws SQLException {
    try (PreparedStatement query = prepare(connection, sql, values);
        ResultSet rows = query.executeQuery()) {
      return rows.next() && rows.getBoolean(1);
    }
  }

  private static boolean change(Connection connection, String sql, Object... values)
      throws SQLException {
    try (PreparedStatement statement = prepare(connection, sql, values)) {
      return statement.executeUpdate() > 0;
    }
  }

  private static PreparedStatement prepare(Connection connection, String sql, Object... values)
      throws SQLException {
    PreparedStatement statement = connection.prepareStatement(sql);
    try {
      for (int i = 0; i < values.length; i++) {
        statement.setObject(i + 1, values[i]);
      }
      return statement;
    } catch (SQLException fault) {
      statement.close();
      throw fault;
    }
  }
}
