package dev.semel;

import io.grpc.ConnectivityState;
import io.grpc.ManagedChannel;
import java.util.List;

/**
 * Keeps a stream to each replica, and chooses one for each try. It passes over replicas that failed
 * lately or have yet to answer. It lives on the loop.
 */
final class Replicas {
  private static final long FIRST_REST = Loop.millis(1000);
  private static final long LONGEST_REST = Loop.millis(30_000);
  // Each new stream goes to the next address of a name, which spreads the load over them.
  private static final long STREAM_AGE = Loop.millis(10_000);
  private static final long RECONNECT_SPACING = Loop.millis(250);

  final Loop loop = new Loop();
  private final Endpoint endpoint;
  private final List<Replica> replicas;
  private int turn;

  Replicas(Endpoint endpoint) {
    this.endpoint = endpoint;
    replicas = endpoint.targets.stream().map(Replica::new).toList();
  }

  /** Makes one try. A replica counts as silent if it has said nothing for `patience`. */
  void send(OperationStream.Try next, long patience, Runnable done) {
    Replica replica;
    try {
      replica = choose();
    } catch (InvalidArgumentException fault) { // A certificate may be halfway through its rotation.
      next.refusal = Refusal.unavailable(fault.getMessage());
      loop.execute(done);
      return;
    }
    OperationStream stream = replica.stream;
    stream.add(
        next,
        () -> {
          if (replica.stream == stream) {
            replica.learn(next.refusal, patience);
          }
          done.run();
        });
  }

  void disconnect() {
    replicas.forEach(Replica::dropChannel);
  }

  private Replica choose() {
    turn = (turn + 1) % replicas.size();
    Replica unproven = null;
    for (int i = 0; i < replicas.size(); i++) {
      Replica replica = replicas.get((turn + i) % replicas.size());
      if (replica.stream != null && replica.stream.isBroken()) {
        replica.failed();
      }
      if (replica.isResting()) {
        continue;
      }
      replica.connect();
      if (replica.stream.hasAnswered()) {
        return replica;
      }
      unproven = unproven == null ? replica : unproven;
    }
    Replica chosen = unproven == null ? replicas.get(turn) : unproven;
    chosen.connect();
    return chosen;
  }

  private final class Replica {
    private final String target;
    private ManagedChannel channel;
    private OperationStream stream;
    private long dialledAt;
    private long reconnectedAt;
    private long rest;
    private long restUntil = System.nanoTime();

    Replica(String target) {
      this.target = target;
    }

    boolean isResting() {
      return restUntil - System.nanoTime() > 0;
    }

    void connect() {
      if (stream != null && stream.isOpen() && stream.age() < STREAM_AGE) {
        return;
      }
      dropStream();
      long now = System.nanoTime();
      if (channel == null) {
        channel = endpoint.dial(target, loop);
        dialledAt = now;
        reconnectedAt = now;
      } else if (now - reconnectedAt > RECONNECT_SPACING
          && channel.getState(false) == ConnectivityState.TRANSIENT_FAILURE) {
        // gRPC's own backoff leaves a restarted server unused for up to 120 s.
        channel.resetConnectBackoff();
        reconnectedAt = now;
      }
      stream = new OperationStream(loop, channel, endpoint.headers());
    }

    void learn(Refusal refusal, long patience) {
      if (refusal == null) {
        rest = 0;
        restUntil = System.nanoTime();
      } else if (refusal.equals(Refusal.TIMED_OUT)) {
        if (stream.silence() >= patience / 10 * 9) {
          restUntil = System.nanoTime() + LONGEST_REST;
          dropChannel();
        }
      } else if (refusal.isTransient() && !refusal.equals(Refusal.STREAM_OVER)) {
        failed();
      }
    }

    /** Rests the replica, so that resends prefer another. */
    void failed() {
      boolean broken = stream.isBroken();
      if (broken && System.nanoTime() - dialledAt > STREAM_AGE) {
        dropChannel();
      }
      if (broken || !isResting()) {
        dropStream();
      }
      if (!isResting()) {
        rest = Math.min(Math.max(2 * rest, FIRST_REST), LONGEST_REST);
        restUntil = System.nanoTime() + rest;
      }
    }

    void dropStream() {
      if (stream != null) {
        stream.retire();
        stream = null;
      }
    }

    /**
     * An old channel keeps choosing a frozen replica until keepalive notices. A new one resolves
     * the name, reads rotated certificates, and uses only the addresses that finish a handshake.
     */
    void dropChannel() {
      dropStream();
      if (channel != null) {
        channel.shutdown(); // Its streams may still finish.
        channel = null;
      }
    }
  }
}
