package dev.semel;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import com.google.protobuf.ByteString;
import dev.semel.v1.Checkpoint;
import dev.semel.v1.ClaimResponse;
import dev.semel.v1.CompleteRequest;
import dev.semel.v1.FailRequest;
import dev.semel.v1.FailureKind;
import dev.semel.v1.Operation;
import dev.semel.v1.RenewRequest;
import dev.semel.v1.Result;
import dev.semel.v1.Source;
import java.io.IOException;
import java.util.Optional;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;

/** What running work knows of its claim. Its lease is renewed until its ending has landed. */
public final class Attempt {
  private static final int CHECKPOINT_BYTES = 64 << 10;
  // Once its caller is interrupted, an ending gets this long before it goes on in the background.
  static final long ENDING_GRACE = Loop.millis(2000);

  private final Semel client;
  private final Name name;
  private final ClaimResponse grant;
  private final long lease;
  private Future<?> renewer;
  private Call renewal;
  private long leaseEnds;
  private boolean lost;
  private boolean ended;
  private long sequence;
  private Checkpoint checkpoint;

  Attempt(Semel client, Name name, ClaimResponse grant, long since) {
    this.client = client;
    this.name = name;
    this.grant = grant;
    lease = Call.nanos(grant.getLease());
    leaseEnds = since + lease;
    sequence = grant.getCheckpoint().getSequence();
    checkpoint = grant.hasCheckpoint() ? grant.getCheckpoint() : null;
    renewAt(since + lease / 3);
  }

  /** Counts the key's grants from 1. It can serve as a fencing token. */
  public long number() {
    return grant.getAttempt();
  }

  /** Whether an earlier attempt may have acted. */
  public boolean previousUnknown() {
    return grant.getPreviousUnknown();
  }

  /** An idempotency key for a provider: a UUID that is the same on every attempt of one step. */
  public String downstreamKey(String step) {
    return name.downstreamKey(step);
  }

  /** Whether another attempt has the key, or may have: the lease ran out and is not yet renewed. */
  public synchronized boolean leaseLost() {
    return lost || System.nanoTime() - leaseEnds > 0;
  }

  /** The value that this attempt or an earlier one saved last. */
  public synchronized <C> Optional<C> checkpoint(Class<C> type) {
    try {
      return checkpoint == null
          ? Optional.empty()
          : Optional.ofNullable(
              client.json.read(checkpoint.getData().toByteArray(), client.json.type(type)));
    } catch (IOException misfit) {
      throw new InvalidArgumentException(
          "the checkpoint is not a " + type.getName() + ": " + misfit.getMessage());
    }
  }

  /**
   * Stores the value as JSON for later attempts.
   *
   * @throws LeaseLostException after a takeover
   */
  public void saveCheckpoint(Object value) {
    Checkpoint.Builder next = Checkpoint.newBuilder();
    try {
      next.setData(ByteString.copyFrom(client.json.write(value)));
    } catch (IOException unfit) {
      throw new InvalidArgumentException("the checkpoint cannot be stored: " + unfit.getMessage());
    }
    if (next.getData().size() > CHECKPOINT_BYTES) {
      throw new InvalidArgumentException("a checkpoint may take 64 KiB at most");
    }
    synchronized (this) { // A save that timed out may still land, so no sequence is used twice.
      next.setSequence(++sequence);
    }
    Call call =
        Call.start(client.replicas, name.renew(renewRequest().setCheckpoint(next)), client.timeout);
    learn(call.answer.join());
    call.reply();
    synchronized (this) {
      if (checkpoint == null || checkpoint.getSequence() < next.getSequence()) {
        checkpoint = next.build();
      }
    }
  }

  /**
   * Stores a result or a final error. It returns null, or why that has not happened within `wait`.
   */
  Refusal finish(Result result, Source source, long wait) {
    if (result.getFailed()) {
      return end(
          name.fail(
              FailRequest.newBuilder()
                  .setToken(grant.getToken())
                  .setKind(FailureKind.FAILURE_KIND_FINAL)
                  .setResult(result)
                  .setSource(source)),
          wait);
    }
    return end(
        name.complete(
            CompleteRequest.newBuilder()
                .setToken(grant.getToken())
                .setResult(result)
                .setSource(source)),
        wait);
  }

  void fail(FailRequest.Builder failure) {
    end(
        name.fail(failure.setToken(grant.getToken())),
        failure.hasResult() ? client.recordTimeout : client.timeout);
  }

  /** Sending goes on after the wait, and the lease is kept, whatever becomes of the caller. */
  private Refusal end(Operation ending, long wait) {
    int held;
    synchronized (this) {
      held = checkpoint == null ? 0 : checkpoint.getData().size();
    }
    Call call = client.backlog.send(ending, name, number(), held, wait, this::stopRenewing);
    try {
      return call.answer.get().refusal();
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
      Refusal late =
          Refusal.unavailable(
              "the thread was interrupted, and recording goes on in the background");
      return call.answer
          .thenApply(Call.Answer::refusal)
          .completeOnTimeout(late, ENDING_GRACE, NANOSECONDS)
          .join();
    } catch (ExecutionException impossible) {
      throw new IllegalStateException(impossible);
    }
  }

  private RenewRequest.Builder renewRequest() {
    return RenewRequest.newBuilder().setToken(grant.getToken()).setLease(grant.getLease());
  }

  private synchronized void renewAt(long time) {
    if (!ended) {
      renewer = client.replicas.loop.after(time - System.nanoTime(), this::renew);
    }
  }

  /**
   * Keeps trying through an outage, since a lapsed lease is ours until another attempt takes it.
   */
  private synchronized void renew() {
    // A stalled replica must not use up a short lease.
    long patience = Math.min(Call.TRY_TIMEOUT, Math.max(lease / 4, Loop.millis(300)));
    renewal = Call.start(client.replicas, name.renew(renewRequest()), client.timeout, 0, patience);
    renewal.answer.thenAccept(
        answer -> {
          learn(answer);
          if (answer.refusal() == null) {
            renewAt(answer.since() + lease / 3);
          } else if (!answer.refusal().isLeaseLost()) {
            renewAt(System.nanoTime() + Math.min(lease / 10, Call.LAST_BACKOFF));
          }
        });
  }

  private synchronized void learn(Call.Answer answer) {
    if (answer.refusal() != null) {
      lost |= answer.refusal().reason().equals("LEASE_LOST");
      return;
    }
    long ends = answer.since() + Call.nanos(answer.reply().getRenew().getLease());
    if (ends - leaseEnds > 0) {
      leaseEnds = ends;
    }
  }

  private synchronized void stopRenewing() {
    ended = true;
    renewer.cancel(false);
    if (renewal != null) {
      renewal.leave();
    }
  }
}
