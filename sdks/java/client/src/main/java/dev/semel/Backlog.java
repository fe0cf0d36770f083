package dev.semel;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import dev.semel.v1.FailRequest;
import dev.semel.v1.FailureKind;
import dev.semel.v1.Operation;
import java.lang.System.Logger.Level;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;

/** Keeps sending results and withdrawals until Semel has them, within a bound on memory. */
final class Backlog {
  static final long MOST_BYTES = 64 << 20;
  // What an entry costs beside its request.
  private static final int ENTRY_BYTES = 4 << 10;
  // Overdue entries take turns, so that they do not flood a server that has just come back.
  private static final int OVERDUE_IN_FLIGHT = 64;

  /** One Complete or Fail. */
  private static final class Entry {
    Operation operation;
    Name name;
    // Zero for a withdrawal.
    long attempt;
    long size;
    Runnable finished;
    boolean admitted;
    Call call;

    @Override
    public String toString() {
      return (attempt == 0
              ? "the withdrawal of a claim on "
              : "the result of attempt " + attempt + " at ")
          + name;
    }
  }

  private final Replicas replicas;
  private final long timeout;
  private final long limit;
  private final Set<Entry> entries = new LinkedHashSet<>();
  private final Deque<Entry> overdue = new ArrayDeque<>();
  private int overdueInFlight;
  private int expected;
  private long bytes;
  private int dropped;
  private int abandoned;

  Backlog(Replicas replicas, long timeout, long limit) {
    this.replicas = replicas;
    this.timeout = timeout;
    this.limit = limit;
  }

  /**
   * Starts sending an ending. The call that it returns lasts up to `wait`, and sending goes on
   * after that if the ending fits. `finished` runs when sending stops, for whatever reason.
   */
  synchronized Call send(
      Operation operation, Name name, long attempt, int heldBytes, long wait, Runnable finished) {
    Entry entry = new Entry();
    entry.operation = operation;
    entry.name = name;
    entry.attempt = attempt;
    entry.size = (long) operation.getSerializedSize() + heldBytes + ENTRY_BYTES;
    entry.finished = finished;
    entries.add(entry);
    admit(entry);
    Call call = Call.start(replicas, operation, wait);
    entry.call = call;
    call.answer.thenAccept(answer -> answered(entry, answer.refusal()));
    return call;
  }

  /** Takes back a Claim whose work never began, which would otherwise lapse into doubt. */
  void withdraw(Name name, FailRequest.Builder request) {
    request.setKind(FailureKind.FAILURE_KIND_RETRYABLE).setMessage("never started");
    send(name.fail(request), name, 0, 0, timeout, () -> {});
  }

  /** Makes a close wait for this stage too, since it may add a withdrawal. */
  synchronized void expect(CompletableFuture<?> stage) {
    expected++;
    stage.whenComplete((result, fault) -> arrived());
  }

  /** Waits for the backlog to empty. It then gives up what is left, and returns a line for each. */
  synchronized List<String> drain(long patience) {
    long deadline = System.nanoTime() + patience;
    boolean interrupted = false;
    while ((expected > 0 || !entries.isEmpty()) && deadline - System.nanoTime() > 0) {
      try {
        NANOSECONDS.timedWait(this, deadline - System.nanoTime());
      } catch (InterruptedException later) {
        interrupted = true;
      }
    }
    if (interrupted) {
      Thread.currentThread().interrupt();
    }
    abandoned += counts().results();
    List<Entry> lost = List.copyOf(entries);
    lost.forEach(this::remove);
    overdue.clear();
    return lost.stream()
        .map(entry -> "Semel abandoned " + entry + ", since the client is closing")
        .toList();
  }

  synchronized Unrecorded counts() {
    int results = (int) entries.stream().filter(entry -> entry.attempt > 0).count();
    return new Unrecorded(results, entries.size() - results, bytes, dropped, abandoned);
  }

  private synchronized void arrived() {
    expected--;
    notifyAll();
  }

  private synchronized void answered(Entry entry, Refusal refusal) {
    if (!entries.contains(entry)) {
      return;
    }
    if (refusal == null) {
      remove(entry);
    } else if (refusal.isLastWord()) {
      remove(entry);
      Loop.LOG.log(Level.WARNING, "Semel refused " + entry + ": " + refusal.message());
    } else if (admit(entry)) {
      overdue.add(entry);
      resend();
    } else {
      remove(entry);
      dropped += entry.attempt > 0 ? 1 : 0;
      Loop.LOG.log(Level.ERROR, "Semel dropped " + entry + ", since too many wait to be recorded");
    }
  }

  private void resend() {
    while (overdueInFlight < OVERDUE_IN_FLIGHT && !overdue.isEmpty()) {
      Entry entry = overdue.remove();
      overdueInFlight++;
      entry.call = Call.start(replicas, entry.operation, timeout);
      entry.call.answer.thenAccept(
          answer -> {
            Refusal refusal = answer.refusal();
            // A call has already paused between its tries, unless it was refused outright.
            boolean hasty = refusal != null && !refusal.isTransient() && !refusal.isLastWord();
            replicas.loop.after(hasty ? Call.LAST_BACKOFF : 0, () -> endTurn(entry, refusal));
          });
    }
  }

  private synchronized void endTurn(Entry entry, Refusal refusal) {
    overdueInFlight--;
    answered(entry, refusal);
    resend();
  }

  /**
   * Counts the entry against the bound, if it fits. Withdrawals leave most of the room to results.
   */
  private boolean admit(Entry entry) {
    if (!entry.admitted && bytes + entry.size <= (entry.attempt == 0 ? limit / 4 : limit)) {
      entry.admitted = true;
      bytes += entry.size;
    }
    return entry.admitted;
  }

  private void remove(Entry entry) {
    entries.remove(entry);
    bytes -= entry.admitted ? entry.size : 0;
    entry.call.leave();
    entry.finished.run();
    notifyAll();
  }
}
