package dev.semel;

import java.util.Optional;

/** Finds out what an earlier attempt did. Throwing means that it is not known yet. */
@FunctionalInterface
public interface Reconciler<T, E extends Exception> {
  /** Returns that attempt's result, or nothing if it did not act. */
  Optional<T> find(Attempt attempt) throws E;
}
