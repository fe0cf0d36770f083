package dev.semel;

/** What happens after an attempt that may have acted. */
public enum OnUnknown {
  /** Runs the work again. It suits work that is safe to repeat. */
  RETRY,
  /** Keeps the key until someone finds out what happened. */
  HOLD
}
