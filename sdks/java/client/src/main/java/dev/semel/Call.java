package dev.semel;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import dev.semel.v1.Operation;
import dev.semel.v1.Outcome;
import dev.semel.v1.Reply;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ThreadLocalRandom;

/**
 * One operation, which is sent again until it is answered or its time is up. All are safe to
 * repeat.
 */
final class Call {
  // A try that takes longer is taken for a stalled replica. Each timeout doubles the next bound, so
  // that a service that is merely slow still gets to answer.
  static final long TRY_TIMEOUT = Loop.millis(2000);
  static final long LAST_BACKOFF = Loop.millis(1000);
  private static final long FIRST_BACKOFF = Loop.millis(20);
  // A wait is cut into slices, so that a stalled replica cannot use it all up.
  private static final long WAIT_SLICE = Loop.millis(2000);
  private static final long WAIT_SPACING = Loop.millis(50);

  /**
   * How a call ended.
   *
   * @param refusal null if there is a reply
   * @param since when a lease in the reply began
   * @param inDoubt a try whose reply never came may have been applied, or may yet be
   */
  record Answer(Reply reply, Refusal refusal, long since, boolean inDoubt) {}

  /** Completes on the loop, and never exceptionally. */
  final CompletableFuture<Answer> answer = new CompletableFuture<>();

  private final Replicas replicas;
  private final Operation operation;
  private final long timeout;
  private final long waitUntil;
  private long deadline;
  private long patience;
  private long backoff = FIRST_BACKOFF;
  private boolean waiting;
  private boolean inDoubt;
  private Refusal last;
  private volatile boolean left;

  private Call(Replicas replicas, Operation operation, long timeout, long wait, long patience) {
    this.replicas = replicas;
    this.operation = operation;
    this.timeout = timeout;
    this.patience = patience;
    waitUntil = System.nanoTime() + wait;
    deadline = System.nanoTime() + timeout;
  }

  static Call start(Replicas replicas, Operation operation, long timeout) {
    return start(replicas, operation, timeout, 0, TRY_TIMEOUT);
  }

  /** A Claim waits up to `wait` for a key in progress. `patience` bounds the first try. */
  static Call start(
      Replicas replicas, Operation operation, long timeout, long wait, long patience) {
    Call call = new Call(replicas, operation, timeout, wait, patience);
    replicas.loop.execute(call::send);
    return call;
  }

  static com.google.protobuf.Duration duration(long nanos) {
    return com.google.protobuf.Duration.newBuilder()
        .setSeconds(nanos / 1_000_000_000)
        .setNanos((int) (nanos % 1_000_000_000))
        .build();
  }

  static long nanos(com.google.protobuf.Duration duration) {
    return duration.getSeconds() * 1_000_000_000 + duration.getNanos();
  }

  /** Nobody wants the answer any more, so the operation is not sent again. */
  void leave() {
    left = true;
  }

  /** Waits for the reply, whether or not the thread is interrupted. */
  Reply reply() {
    Answer got = answer.join();
    if (got.refusal() != null) {
      throw got.refusal().exception();
    }
    return got.reply();
  }

  private void send() {
    if (left) {
      refuse(Refusal.unavailable("the caller has left"));
      return;
    }
    long sentAt = System.nanoTime();
    long wait = waiting ? Math.max(0, Math.min(waitUntil - sentAt, WAIT_SLICE)) : 0;
    Operation sent =
        wait == 0
            ? operation
            : Operation.newBuilder()
                .setClaim(operation.getClaim().toBuilder().setWait(duration(wait)))
                .build();
    var next =
        new OperationStream.Try(
            sent, wait > 0, sentAt + Math.min(wait + patience, deadline - sentAt));
    replicas.send(next, patience, () -> conclude(next, sentAt));
  }

  private void conclude(OperationStream.Try over, long sentAt) {
    long now = System.nanoTime();
    if (over.refusal != null) {
      resendIfTransient(over, now);
    } else if (over.reply.getClaim().getOutcome() == Outcome.OUTCOME_IN_PROGRESS
        && waitUntil - now > 0) {
      long pause = waiting ? Math.min(WAIT_SPACING - (now - sentAt), waitUntil - now) : 0;
      waiting = true;
      deadline = waitUntil + timeout;
      last = null;
      replicas.loop.after(pause, this::send);
    } else {
      answer.complete(new Answer(over.reply, null, over.waits ? now : sentAt, inDoubt));
    }
  }

  private void resendIfTransient(OperationStream.Try over, long now) {
    Refusal refusal = over.refusal;
    if (!refusal.isTransient()) {
      refuse(refusal);
      return;
    }
    inDoubt |= over.written && !refusal.reason().equals("OVERLOADED");
    boolean timedOut = refusal.equals(Refusal.TIMED_OUT);
    long pause = 0;
    if (timedOut) {
      patience *= 2;
    } else if (!refusal.equals(Refusal.STREAM_OVER)) {
      // The last pause shrinks, so that there is still a try near the deadline.
      pause = ThreadLocalRandom.current().nextLong(backoff / 2, backoff);
      pause = Math.min(pause, Math.max((deadline - now) / 2, FIRST_BACKOFF));
      backoff = Math.min(2 * backoff, LAST_BACKOFF);
    }
    if (last == null || !timedOut) { // A timeout says less than a refusal.
      last = refusal;
    }
    if (deadline - now > pause) {
      replicas.loop.after(pause, this::send);
    } else {
      refuse(
          Refusal.unavailable(
              "no answer within " + NANOSECONDS.toMillis(timeout) + " ms: " + last.message()));
    }
  }

  private void refuse(Refusal refusal) {
    answer.complete(new Answer(Reply.getDefaultInstance(), refusal, 0, inDoubt));
  }
}
