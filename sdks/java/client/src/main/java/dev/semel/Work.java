package dev.semel;

/**
 * Does an operation. Unless it is marked as final or retryable, an error means that it may have
 * acted.
 */
@FunctionalInterface
public interface Work<T, E extends Exception> {
  T run(Attempt attempt) throws E;
}
