package dev.semel;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import dev.semel.v1.ClaimRequest;
import dev.semel.v1.ClaimResponse;
import dev.semel.v1.FailRequest;
import dev.semel.v1.FailureKind;
import dev.semel.v1.Operation;
import dev.semel.v1.Outcome;
import dev.semel.v1.Result;
import dev.semel.v1.Source;
import java.lang.System.Logger.Level;
import java.lang.reflect.Type;
import java.time.Duration;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.stream.BaseStream;

/**
 * One protected call, step by step, for a framework that decides by itself when work has ended.
 * Applications call {@link Semel#once} instead. A granted call keeps its lease until one method
 * here ends it.
 */
public final class Execution<T> {
  final Semel client;
  final Name name;
  final String fingerprint;
  final Results<T> results;
  private final Request request;
  private ClaimRequest claim;
  private Attempt attempt;
  private Result result;

  Execution(Semel client, Request request, Type type) {
    Class<?> raw = client.json.type(type).getRawClass();
    if (!isFinishedValue(raw)) {
      throw new InvalidArgumentException(
          "work that returns a "
              + raw.getName()
              + " is not finished when it returns, so it cannot be protected");
    }
    this.client = client;
    this.request = request;
    name = Name.of(client.namespace, request.operation, request.scope, request.key);
    fingerprint = request.fingerprint(client.json);
    results = new Results<>(client.json, type, name, request);
  }

  /** False for a future, a stream or a publisher, whose work goes on after it is returned. */
  public static boolean isFinishedValue(Class<?> type) {
    boolean lazy =
        List.of(Future.class, CompletionStage.class, BaseStream.class, Iterator.class).stream()
            .anyMatch(kind -> kind.isAssignableFrom(type));
    return !lazy
        && Arrays.stream(type.getMethods())
            .noneMatch(method -> method.getName().equals("subscribe"));
  }

  /**
   * Claims the key. It returns true if the work may run, and false if there is a {@link #replay}.
   */
  public boolean claim() {
    if (request.onUnknown == null) {
      throw new InvalidArgumentException(
          "say what to do when an attempt may have acted: onUnknown(RETRY) runs the work again, and onUnknown(HOLD) keeps the key until someone finds out");
    }
    return claim(
        request.onUnknown == OnUnknown.HOLD
            ? dev.semel.v1.OnUnknown.ON_UNKNOWN_HOLD
            : dev.semel.v1.OnUnknown.ON_UNKNOWN_RETRY,
        false);
  }

  /** Returns the stored value, or the one given to {@link #returned}. It throws a stored error. */
  public T replay() {
    return results.replay(result);
  }

  public Attempt attempt() {
    return attempt;
  }

  /**
   * Whether both calls are for one key.
   *
   * @throws MismatchException if they are, with different payloads
   */
  public boolean repeats(Execution<?> earlier) {
    if (name.equals(earlier.name) && !fingerprint.equals(earlier.fingerprint)) {
      throw mismatch();
    }
    return name.equals(earlier.name);
  }

  /** Serialises the work's value now, since it may change before it is recorded. */
  public void returned(T value) {
    result = results.store(value);
  }

  /**
   * Ends the attempt with the value that was given to {@link #returned}.
   *
   * @throws UnrecordedException with `value`, if Semel has not stored it in time
   */
  public void complete(T value) {
    complete(value, ownSource());
  }

  /** Ends the attempt as the work's error says: as final, as retryable or as unknown. */
  public void fail(Throwable error) {
    FailRequest.Builder failure = results.classify(error);
    attempt.fail(failure.hasResult() ? failure.setSource(ownSource()) : failure);
  }

  /** Ends an attempt that may have acted. The note is for operators. */
  public void doubt(String note) {
    attempt.fail(
        FailRequest.newBuilder().setKind(FailureKind.FAILURE_KIND_UNKNOWN).setMessage(note));
  }

  /** Ends an attempt whose work never began. The key is then free, for any payload. */
  public void release(String note) {
    attempt.fail(
        FailRequest.newBuilder()
            .setKind(FailureKind.FAILURE_KIND_RETRYABLE)
            .setMessage(note)
            .setUnbind(true));
  }

  void complete(T value, Source source) {
    Refusal refusal = attempt.finish(result, source, client.recordTimeout);
    if (refusal != null) {
      throw new UnrecordedException(value, refusal.exception());
    }
  }

  Result result() {
    return result;
  }

  Source ownSource() {
    boolean checked =
        attempt.previousUnknown()
            && claim.getOnUnknown() == dev.semel.v1.OnUnknown.ON_UNKNOWN_RECONCILE;
    return checked ? Source.SOURCE_WORK : Source.SOURCE_UNSPECIFIED;
  }

  /** Claims for a caller who finds out what an earlier attempt did. */
  boolean claimToReconcile(boolean hasReceipt) {
    if (request.onUnknown != null) {
      throw new InvalidArgumentException(
          "leave out onUnknown, since a receipt or a reconciler says what happened");
    }
    return claim(dev.semel.v1.OnUnknown.ON_UNKNOWN_RECONCILE, hasReceipt);
  }

  /**
   * Ends the attempt, and lists the key as held. Semel takes it that a receipt settles any doubt,
   * so the key is claimed once more with none.
   */
  void hold() {
    doubt("committed with no result");
    try {
      if (send(claim.toBuilder().setHasReceipt(false), 0)) {
        doubt("committed with no result");
      }
    } catch (SemelException | CancellationException refused) {
      Loop.LOG.log(Level.DEBUG, "Only its receipt holds " + name, refused);
    }
  }

  private boolean claim(dev.semel.v1.OnUnknown onUnknown, boolean hasReceipt) {
    ClaimRequest.Builder next =
        ClaimRequest.newBuilder()
            .setFingerprint(fingerprint)
            .setOnUnknown(onUnknown)
            .setHasReceipt(hasReceipt)
            .putAllLabels(request.labels);
    if (request.lease != null) {
      next.setLease(Call.duration(NANOSECONDS.convert(request.lease)));
    }
    if (request.retention != null) {
      next.setRetention(Call.duration(NANOSECONDS.convert(request.retention)));
    }
    return send(next, request.wait.toNanos());
  }

  private boolean send(ClaimRequest.Builder next, long wait) {
    if (Thread.currentThread().isInterrupted()) {
      throw interrupted();
    }
    // One id for every resend, so that a grant whose reply was lost is given again.
    Operation operation = name.claim(next.setAttemptId(UUID.randomUUID().toString()));
    claim = operation.getClaim();
    Call call = Call.start(client.replicas, operation, client.timeout, wait, Call.TRY_TIMEOUT);
    Call.Answer answer;
    try {
      answer = call.answer.get();
    } catch (InterruptedException interrupted) {
      call.leave();
      client.backlog.expect(call.answer.thenAccept(late -> giveBack(late, operation.getClaim())));
      Thread.currentThread().interrupt();
      throw interrupted();
    } catch (ExecutionException impossible) {
      throw new IllegalStateException(impossible);
    }
    ClaimResponse response = answer.reply().getClaim();
    if (response.getOutcome() == Outcome.OUTCOME_ACQUIRED) {
      attempt = new Attempt(client, name, response, answer.since());
      return true;
    }
    if (response.getOutcome() == Outcome.OUTCOME_REPLAY) {
      result = response.getResult();
      return false;
    }
    giveBack(answer, claim);
    throw answer.refusal() == null ? refusal(response) : answer.refusal().exception();
  }

  /** Withdraws whatever a Claim was or may have been granted, since its work will not begin. */
  private void giveBack(Call.Answer answer, ClaimRequest sent) {
    ClaimResponse response = answer.reply().getClaim();
    if (response.getOutcome() == Outcome.OUTCOME_ACQUIRED) {
      client.backlog.withdraw(
          name, FailRequest.newBuilder().setToken(response.getToken()).setUnbind(true));
    } else if (answer.inDoubt() && response.getOutcome() != Outcome.OUTCOME_REPLAY) {
      client.backlog.withdraw(name, FailRequest.newBuilder().setAttemptId(sent.getAttemptId()));
    }
  }

  private SemelException refusal(ClaimResponse response) {
    return switch (response.getOutcome()) {
      case OUTCOME_IN_PROGRESS ->
          new InProgressException(
              name + " is in progress", Duration.ofNanos(Call.nanos(response.getRetryAfter())));
      case OUTCOME_MISMATCH -> mismatch();
      case OUTCOME_EXPIRED ->
          new ExpiredException(name + " was used, and its result is no longer kept");
      case OUTCOME_HELD ->
          new OutcomeUnknownException(name + " is held: an earlier attempt may have acted");
      default ->
          new SemelException(
              name
                  + " got outcome "
                  + response.getOutcomeValue()
                  + ", which this client does not know");
    };
  }

  MismatchException mismatch() {
    return new MismatchException(name + " was first used with another payload");
  }

  private static CancellationException interrupted() {
    return new CancellationException("the thread was interrupted before the work began");
  }
}
