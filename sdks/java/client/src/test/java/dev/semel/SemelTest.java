package dev.semel;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.semel.v1.CompleteRequest;
import io.grpc.Context;
import java.io.IOException;
import java.net.ConnectException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.SocketException;
import java.net.SocketTimeoutException;
import java.net.http.HttpTimeoutException;
import java.time.Duration;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;

/** What the conformance suite cannot ask for. It needs a server at SEMEL_ADDRESS. */
class SemelTest {
  private static Request.Builder request() {
    return Request.builder("charge")
        .key(UUID.randomUUID().toString())
        .payload(1)
        .onUnknown(OnUnknown.HOLD);
  }

  @Test
  void aScopeIsRequired() {
    assertThrows(InvalidArgumentException.class, () -> request().build());
  }

  @Test
  void workThatIsNotFinishedWhenItReturnsIsRefused() {
    try (Semel semel = Semel.builder().build()) {
      assertThrows(
          InvalidArgumentException.class,
          () -> semel.once(request().scope("").build(), Future.class, attempt -> null));
    }
  }

  @Test
  void aBaseClassInRetryOnDoesNotCoverATimeoutOrABrokenConnection() {
    try (Semel semel = Semel.builder().timeout(Duration.ofMinutes(1)).build()) {
      assertEquals(1, runs(semel, new SocketTimeoutException(), IOException.class));
      assertEquals(1, runs(semel, new HttpTimeoutException("late"), Exception.class));
      assertEquals(1, runs(semel, new IOException(new SocketException("reset")), Exception.class));
      assertEquals(2, runs(semel, new ConnectException(), IOException.class));
      assertEquals(2, runs(semel, new SocketTimeoutException(), SocketTimeoutException.class));
    }
  }

  /** How often two calls run work that throws. */
  private static int runs(Semel semel, Exception error, Class<? extends Exception> retryOn) {
    Request request = request().scope("").retryOn(retryOn).build();
    var runs = new AtomicInteger();
    Work<String, Exception> work =
        attempt -> {
          runs.incrementAndGet();
          throw error;
        };
    for (int call = 0; call < 2; call++) {
      assertThrows(Exception.class, () -> semel.once(request, String.class, work));
    }
    return runs.get();
  }

  @Test
  void anInboundCallsCancellationCancelsNoEnding() throws Exception {
    Request request = request().scope("").build();
    try (Semel semel = Semel.builder().timeout(Duration.ofMinutes(1)).build();
        var inbound = Context.current().withCancellation()) {
      assertEquals(
          "paid",
          inbound.call(
              () ->
                  semel.once(
                      request,
                      String.class,
                      attempt -> {
                        inbound.cancel(null);
                        return "paid";
                      })));
      assertEquals("paid", semel.once(request, String.class, attempt -> "again"));
    }
  }

  @Test
  void whatDoesNotFitIsDroppedAndAnExitNamesTheRest() throws IOException {
    try (var silent = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"))) {
      var replicas =
          new Replicas(
              new Endpoint(
                  name -> name.equals("ADDRESS") ? "127.0.0.1:" + silent.getLocalPort() : ""));
      var backlog = new Backlog(replicas, Loop.millis(50), 10_000);
      var name = new Name("default", "charge", "a secret key");
      var dropped = new CompletableFuture<Integer>();
      for (int attempt = 1; attempt <= 3; attempt++) {
        int number = attempt;
        backlog.send(
            name.complete(CompleteRequest.newBuilder()),
            name,
            attempt,
            0,
            Loop.millis(50),
            () -> dropped.complete(number));
      }
      assertEquals(3, dropped.join());
      List<String> abandoned = backlog.drain(Loop.millis(50));
      assertEquals(2, abandoned.size());
      assertFalse(abandoned.get(0).contains("secret"));
      assertEquals(new Unrecorded(0, 0, 0, 1, 2), backlog.counts());
    }
  }
}
