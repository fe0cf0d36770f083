package dev.semel;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import dev.semel.v1.IdempotencyServiceGrpc;
import dev.semel.v1.Operation;
import dev.semel.v1.Reply;
import dev.semel.v1.StreamOperation;
import dev.semel.v1.StreamReply;
import dev.semel.v1.StreamRequest;
import dev.semel.v1.StreamResponse;
import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.Status;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;

/** One Stream RPC. Tries that queue up together leave in one request. It lives on the loop. */
final class OperationStream extends ClientCall.Listener<StreamResponse> {
  private static final int REQUEST_OPERATIONS = 1000;
  private static final int REQUEST_BYTES = 4 << 20;
  // The id, the time limit, and the tags and lengths around an operation.
  private static final int FRAMING_BYTES = 64;
  // With more unanswered, tries queue here, where endings can overtake Claims.
  private static final int MOST_UNANSWERED = 1000;
  private static final long LONGEST_LINGER = Loop.millis(4);

  /** One sending of an operation. It ends with a reply or a refusal. */
  static final class Try {
    final Operation operation;
    final boolean waits;
    final long deadline;
    boolean written;
    Reply reply;
    Refusal refusal;
    private long id;
    private Future<?> timer;
    private Runnable done;

    Try(Operation operation, boolean waits, long deadline) {
      this.operation = operation;
      this.waits = waits;
      this.deadline = deadline;
    }
  }

  private final Loop loop;
  private final ClientCall<StreamRequest, StreamResponse> rpc;
  private final Map<Long, Try> pending = new LinkedHashMap<>();
  // Renewals and endings, which protect work that has begun.
  private final Deque<Try> urgent = new ArrayDeque<>();
  private final Deque<Try> claims = new ArrayDeque<>();
  private final long openedAt = System.nanoTime();
  private long heardAt = openedAt;
  private long lastId;
  private int unanswered;
  private boolean answered;
  private boolean retired;
  private boolean finished;
  private boolean flushing;
  private Future<?> linger;
  private Refusal ended;

  OperationStream(Loop loop, ManagedChannel channel, Metadata headers) {
    this.loop = loop;
    rpc = channel.newCall(IdempotencyServiceGrpc.getStreamMethod(), CallOptions.DEFAULT);
    rpc.start(this, headers);
    rpc.request(Integer.MAX_VALUE);
    // The answer to an empty request shows that the replica is alive.
    rpc.sendMessage(StreamRequest.getDefaultInstance());
  }

  void add(Try next, Runnable done) {
    next.id = ++lastId;
    next.done = done;
    next.timer =
        loop.after(
            next.deadline - System.nanoTime(), () -> settle(next.id, null, Refusal.TIMED_OUT));
    pending.put(next.id, next);
    (next.operation.hasClaim() ? claims : urgent).add(next);
    scheduleFlush();
  }

  /** The stream gets no more tries. Those that it has may still be answered. */
  void retire() {
    retired = true;
    finishIfDone();
  }

  boolean isOpen() {
    return ended == null;
  }

  boolean isBroken() {
    return ended != null && !ended.equals(Refusal.STREAM_OVER);
  }

  boolean hasAnswered() {
    return answered;
  }

  long age() {
    return System.nanoTime() - openedAt;
  }

  long silence() {
    return System.nanoTime() - heardAt;
  }

  @Override
  public void onMessage(StreamResponse response) {
    answered = true;
    heardAt = System.nanoTime();
    for (StreamReply item : response.getRepliesList()) {
      Reply reply = item.getReply();
      settle(item.getId(), reply, reply.hasError() ? Refusal.of(reply.getError()) : null);
    }
  }

  @Override
  public void onClose(Status status, Metadata trailers) {
    if (!status.isOk()) {
      ended = Refusal.of(status);
    } else if (pending.isEmpty() || lastId > pending.size()) {
      ended = Refusal.STREAM_OVER;
    } else { // To resend at once would be to spin on a server that takes nothing.
      ended = Refusal.unavailable("the replica ended the stream and answered nothing");
    }
    List.copyOf(pending.keySet()).forEach(id -> settle(id, null, ended));
  }

  private void settle(long id, Reply reply, Refusal refusal) {
    Try over = pending.remove(id);
    if (over == null) {
      return;
    }
    over.timer.cancel(false);
    if (over.written && !over.waits) {
      unanswered--;
    }
    over.reply = reply;
    over.refusal = refusal;
    scheduleFlush();
    finishIfDone();
    over.done.run();
  }

  /** Leaves a live server a moment to end the stream in order. */
  private void finishIfDone() {
    if (retired && !finished && ended == null && pending.isEmpty()) {
      finished = true;
      rpc.halfClose();
      loop.after(Loop.millis(100), () -> rpc.cancel("retired", null));
    }
  }

  /**
   * Holds a few tries back while many are unanswered. A request costs the server several times what
   * an operation does, so one for each would keep it behind.
   */
  private void scheduleFlush() {
    int queued = urgent.size() + claims.size();
    if (queued == 0 || flushing) {
      return;
    }
    if (queued >= unanswered) {
      flushing = true;
      loop.execute(this::flush);
    } else if (linger == null) {
      linger = loop.after(LONGEST_LINGER, this::flush);
    }
  }

  private void flush() {
    flushing = false;
    if (linger != null) {
      linger.cancel(false);
      linger = null;
    }
    for (StreamRequest request = nextRequest();
        request.getOperationsCount() > 0;
        request = nextRequest()) {
      rpc.sendMessage(request);
    }
  }

  private StreamRequest nextRequest() {
    StreamRequest.Builder request = StreamRequest.newBuilder();
    long now = System.nanoTime();
    int size = 0;
    for (Deque<Try> queue : List.of(urgent, claims)) {
      for (; !queue.isEmpty(); queue.remove()) {
        Try next = queue.element();
        if (!pending.containsKey(next.id)) {
          continue;
        }
        size += next.operation.getSerializedSize() + FRAMING_BYTES;
        if (size > REQUEST_BYTES
            || request.getOperationsCount() == REQUEST_OPERATIONS
            || unanswered >= MOST_UNANSWERED) {
          return request.build();
        }
        next.written = true;
        if (!next.waits) {
          unanswered++;
        }
        int left = (int) Math.max(NANOSECONDS.toMillis(next.deadline - now), 1);
        request.addOperations(
            StreamOperation.newBuilder()
                .setId(next.id)
                .setOperation(next.operation)
                .setTimeoutMs(left));
      }
    }
    return request.build();
  }
}
