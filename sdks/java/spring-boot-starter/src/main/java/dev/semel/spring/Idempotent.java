package dev.semel.spring;

import dev.semel.OnUnknown;
import java.lang.annotation.Documented;
import java.lang.annotation.ElementType;
import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import java.lang.annotation.Target;

/**
 * Runs a bean's method once for each key, and gives every retry the first result. Under a Spring
 * transaction the result is recorded only after the commit. A bean that calls such a method on
 * {@code this}, which would skip Spring's proxy, is refused at start.
 *
 * <p>The scope, key, payload and labels are SpEL expressions over the method's parameters.
 */
@Documented
@Retention(RetentionPolicy.RUNTIME)
@Target(ElementType.METHOD)
public @interface Idempotent {
  /**
   * Names the work, such as "charge". It is part of the record's name, so keep it when you rename
   * the method.
   */
  String operation();

  /** The account, such as {@code #account}, or "" if keys are unique across all accounts. */
  String scope();

  /** The idempotency key, such as {@code #order.id}. */
  String key();

  /** What a retry must repeat. By default, all the arguments by name. */
  String payload() default "";

  /** Commits the result together with the rows of this {@code @Transactional} method. */
  boolean receipt() default false;

  /** What happens after an attempt that may have acted. Give one, unless there is a receipt. */
  OnUnknown[] onUnknown() default {};

  /** Errors that are the operation's answer, and replay. */
  Class<? extends Exception>[] finalOn() default {};

  /** Errors that mean that nothing happened, so that a retry runs the method. */
  Class<? extends Exception>[] retryOn() default {};

  /** What the key is for, each as {@code "order=#order.id"}. */
  String[] labels() default {};

  /** How long the key stays taken if this process dies, such as "30s". */
  String lease() default "";

  /** How long to wait for another attempt to end, such as "0s". */
  String waitUpTo() default "";

  /** How long the result replays, such as "7d", if longer than the namespace's retention. */
  String retention() default "";
}
