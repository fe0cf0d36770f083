package dev.semel;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.InvalidProtocolBufferException;
import com.google.protobuf.UnknownFieldSet;
import dev.semel.v1.FailRequest;
import dev.semel.v1.Result;
import dev.semel.v1.Source;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.UUID;
import javax.sql.DataSource;

/**
 * A protected call whose result commits together with its rows, step by step, for a framework that
 * owns the transaction. Applications call {@link Semel#onceInTransaction} instead.
 *
 * <p>The receipt is written last. So an owner that stalls in its work does not block its successor,
 * and finds the successor's receipt in its way when it wakes. Semel is told only of a receipt that
 * is known to be committed.
 */
public final class Receipt<T> {
  private static final String ENDED = "the work ended the transaction that its receipt belongs to";

  private final Execution<T> execution;
  private final DataSource database;
  private final byte[] id;
  // These identify the work's transaction. MySQL cannot be asked about one, so there it is marked
  // by a row that is deleted before the commit.
  private Long transactionId;
  private byte[] marker;
  private boolean endedByWork;
  private FailRequest.Builder failure;
  private Result found;
  private Result written;

  public Receipt(Execution<T> execution, DataSource database) {
    this.execution = execution;
    this.database = database;
    id = execution.name.receiptId();
  }

  /** Makes the table semel_receipts if it is missing. Many workers may call it at once. */
  public static void createTable(DataSource database) {
    try {
      ReceiptTable.create(database);
    } catch (SQLException fault) {
      throw new ReceiptException("cannot make the table semel_receipts", fault);
    }
  }

  /**
   * Claims the key and looks for an earlier attempt's receipt. It returns true if the work may run,
   * and false if there is a {@link #replay}.
   *
   * @param open the connection of a transaction that the caller already has, or null
   */
  public boolean claim(Connection open) {
    if (!execution.claimToReconcile(true)) {
      found = execution.result();
      return false;
    }
    ReceiptTable.Row row;
    try {
      row =
          open == null
              ? ReceiptTable.apart(database, this::readSettled)
              : ReceiptTable.read(open, id);
    } catch (SQLException | RuntimeException fault) {
      execution.release("its receipt could not be read");
      throw new ReceiptException(
          "cannot read semel_receipts, which Receipt.createTable makes", fault);
    }
    if (row != null) {
      conclude(row);
    }
    return row == null;
  }

  /** Returns an earlier attempt's value, or throws its final error. */
  public T replay() {
    return execution.results.replay(found);
  }

  /** Notes the transaction that the work is about to run in. */
  public void begin(Connection connection) {
    failure = null;
    try {
      if (connection == null || connection.getAutoCommit()) {
        throw new SQLException("no transaction is open on the receipts' DataSource");
      }
      if (ReceiptTable.of(connection) == ReceiptTable.POSTGRES) {
        transactionId = ReceiptTable.transactionId(connection);
      } else {
        marker = Name.sha256(UUID.randomUUID().toString().getBytes(UTF_8));
        insert(connection, marker, null);
      }
    } catch (SQLException fault) {
      throw new ReceiptException("cannot begin the work", fault);
    }
  }

  /** Adds the work's value to the transaction. If this throws, roll the transaction back. */
  public void write(Connection connection, T value) {
    execution.returned(value);
    add(connection, execution.result());
  }

  /**
   * For a transaction that is about to commit though the work threw. A final error becomes the
   * receipt, and any other holds the key. If this throws, roll the transaction back.
   */
  public void writeError(Connection connection, Throwable error) {
    add(connection, classify(error).hasResult() ? failure.getResult() : null);
  }

  /** Whether what was written is still part of the transaction, which has gone on since. */
  public boolean stands(Connection connection) {
    try {
      return ReceiptTable.read(connection, id) != null;
    } catch (SQLException aborted) {
      return false;
    }
  }

  /** Ends the attempt, once the transaction has committed with its receipt. */
  public void committed() {
    if (written == null) {
      execution.hold();
    } else {
      record(written, execution.ownSource());
    }
  }

  /**
   * Ends the attempt, once the transaction has failed and given its connection back. It returns
   * true if there is a {@link #replay} all the same: an owner that wakes late often fails on its
   * successor's rows, and a commit that failed may have landed. Otherwise the cause stands.
   */
  public boolean rolledBack(Throwable cause) {
    Result error = classify(cause).hasResult() ? failure.getResult() : null;
    boolean interrupted = Thread.interrupted(); // A pool gives an interrupted thread no connection.
    boolean wrote;
    ReceiptTable.Row row;
    try (OwnTransaction own = new OwnTransaction(database)) {
      // Some of the work's writes may stand, so a receipt with no result forbids a second run.
      endedByWork |= committedWithoutReceipt(own.connection);
      written = endedByWork ? null : error;
      wrote = (endedByWork || error != null) && insert(own.connection, id, written);
      own.connection.commit();
      row = wrote ? null : ReceiptTable.read(own.connection, id);
    } catch (SQLException | RuntimeException fault) {
      cause.addSuppressed(fault);
      execution.doubt(failure.getMessage()); // The next attempt reads the receipt.
      return false;
    } finally {
      if (interrupted) {
        Thread.currentThread().interrupt();
      }
    }
    if (wrote) {
      committed();
      if (endedByWork) {
        throw cause instanceof ReceiptException known ? known : new ReceiptException(ENDED, cause);
      }
    } else if (row != null) {
      conclude(row);
    } else if (error != null) {
      execution.doubt(failure.getMessage());
    } else {
      execution.attempt().fail(failure);
    }
    return row != null;
  }

  /**
   * Ends the attempt after a rollback, where no connection can be borrowed to look for a receipt.
   */
  public void rolledBackUnchecked() {
    if (endedByWork) {
      execution.hold();
    } else {
      execution.doubt("its transaction did not commit"); // The next attempt looks.
    }
  }

  /** Runs the work of a granted call in a transaction that this class owns. */
  <E extends Exception> T run(TransactionWork<T, E> work) throws E {
    T value;
    try (OwnTransaction own = open()) {
      begin(own.connection);
      value = work.run(own.connection, execution.attempt());
      write(own.connection, value);
      commit(own.connection);
    } catch (Throwable cause) {
      if (rolledBack(cause)) {
        return replay();
      }
      throw cause;
    }
    committed();
    return value;
  }

  private OwnTransaction open() {
    try {
      return new OwnTransaction(database);
    } catch (SQLException fault) {
      throw new ReceiptException("cannot begin a transaction", fault);
    }
  }

  private static void commit(Connection connection) {
    try {
      connection.commit();
    } catch (SQLException fault) {
      throw new ReceiptException("the commit failed", fault);
    }
  }

  private FailRequest.Builder classify(Throwable error) {
    if (failure == null) {
      failure = execution.results.classify(error);
    }
    return failure;
  }

  /**
   * After doubt, a trial insert waits for a receipt that is written but not yet committed. A read
   * would miss that one, and the work would run for nothing.
   */
  private ReceiptTable.Row readSettled(Connection connection) throws SQLException {
    if (execution.attempt().previousUnknown()) {
      insert(connection, id, null);
      connection.rollback();
    }
    return ReceiptTable.read(connection, id);
  }

  private void add(Connection connection, Result result) {
    try {
      endedByWork =
          marker == null
              ? ReceiptTable.transactionId(connection) != transactionId
              : !ReceiptTable.delete(connection, marker);
      if (endedByWork) {
        throw new ReceiptException(ENDED, null);
      }
      if (!insert(connection, id, result)) {
        throw new ReceiptException(
            "another attempt at " + execution.name + " committed first", null);
      }
      written = result;
    } catch (SQLException fault) {
      throw new ReceiptException("the work's transaction is over or has failed", fault);
    }
  }

  private boolean committedWithoutReceipt(Connection connection) throws SQLException {
    if (marker != null) {
      return ReceiptTable.delete(connection, marker);
    }
    return transactionId != null && ReceiptTable.hasCommitted(connection, transactionId);
  }

  /** With no result, it writes a pending receipt. */
  private boolean insert(Connection connection, byte[] rowId, Result result) throws SQLException {
    var row =
        result == null
            ? new ReceiptTable.Row(execution.fingerprint, ReceiptTable.PENDING, new byte[0])
            : new ReceiptTable.Row(
                execution.fingerprint, ReceiptTable.FINISHED, result.toByteArray());
    return ReceiptTable.insert(connection, rowId, execution.name, row);
  }

  /** Ends an attempt that committed nothing, by another attempt's receipt. */
  private void conclude(ReceiptTable.Row row) {
    try {
      found = parse(row);
    } catch (SemelException refused) {
      // A key that Semel had forgotten must not stay tied to a payload that its receipt refuses.
      execution.release("its receipt refused it");
      throw refused;
    }
    if (row.version() == ReceiptTable.PENDING) {
      execution.hold();
      throw new OutcomeUnknownException(
          execution.name + " is held: an earlier attempt committed, and left no result");
    }
    record(found, Source.SOURCE_RECEIPT);
  }

  private Result parse(ReceiptTable.Row row) {
    if (row.version() != ReceiptTable.FINISHED && row.version() != ReceiptTable.PENDING) {
      throw new ReceiptException(
          "the receipt has version " + row.version() + ", which needs a newer client", null);
    }
    if (!row.fingerprint().equals(execution.fingerprint)) {
      throw execution.mismatch();
    }
    try {
      // Another language's strict fingerprint follows the result, as an unknown field.
      return Result.newBuilder()
          .mergeFrom(row.result())
          .setUnknownFields(UnknownFieldSet.getDefaultInstance())
          .build();
    } catch (InvalidProtocolBufferException fault) {
      throw new ReceiptException("the receipt is damaged", fault);
    }
  }

  /** The receipt stands whatever Semel says, so the caller waits only briefly. */
  private void record(Result result, Source source) {
    execution
        .attempt()
        .finish(result, source, Math.min(Attempt.ENDING_GRACE, execution.client.recordTimeout));
  }
}
