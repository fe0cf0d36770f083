package dev.semel;

import java.sql.Connection;

/** Does an operation in a transaction, which it neither commits nor rolls back. */
@FunctionalInterface
public interface TransactionWork<T, E extends Exception> {
  T run(Connection connection, Attempt attempt) throws E;
}
