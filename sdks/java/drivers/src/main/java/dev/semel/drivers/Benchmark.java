package dev.semel.drivers;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.google.protobuf.ByteString;
import dev.semel.OnUnknown;
import dev.semel.Request;
import dev.semel.Semel;
import dev.semel.v1.ClaimRequest;
import dev.semel.v1.ClaimResponse;
import dev.semel.v1.CompleteRequest;
import dev.semel.v1.IdempotencyServiceGrpc;
import dev.semel.v1.Outcome;
import dev.semel.v1.Result;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReferenceArray;
import java.util.function.Supplier;

/**
 * Makes first calls for `make bench`, given "semel" or "stubs" and an address. It answers the lines
 * that benchmarks/worker.py does.
 */
public final class Benchmark {
  private static final int RESULT_BYTES = 256;
  private static final int KEYS_TO_RETRY = 50;

  private interface Charge {
    String once(String key, Supplier<String> work);
  }

  private record Payment(String key, int amount) {}

  private final Charge charge;
  private final String filler = random(RESULT_BYTES);
  private final AtomicLong runs = new AtomicLong();
  private final AtomicLong keys = new AtomicLong();
  private final AtomicReferenceArray<String> recent = new AtomicReferenceArray<>(KEYS_TO_RETRY);

  private Benchmark(Charge charge) {
    this.charge = charge;
  }

  public static void main(String[] arguments)
      throws IOException, InterruptedException, ExecutionException {
    Benchmark benchmark =
        new Benchmark(
            arguments[0].equals("semel") ? withClient(arguments[1]) : withStubs(arguments[1]));
    ObjectMapper json = new ObjectMapper();
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      JsonNode command = json.readTree(line);
      if (command.path(2).asBoolean()) {
        throw new IllegalArgumentException("this driver makes first calls only");
      }
      if (command.path(0).asText().equals("verify")) {
        benchmark.verify();
        System.out.println("null");
      } else {
        System.out.println(
            json.writeValueAsString(
                benchmark.measure(command.path(1).asInt(), command.path(3).asDouble())));
      }
    }
  }

  private static Charge withClient(String address) {
    Semel client = Semel.builder().address(address).build();
    return (key, work) -> {
      Request request =
          Request.builder("charge")
              .scope("")
              .key(key)
              .payload(new Payment(key, 1999))
              .onUnknown(OnUnknown.RETRY)
              .build();
      return client.once(request, String.class, attempt -> work.get());
    };
  }

  private static Charge withStubs(String address) {
    var stub =
        IdempotencyServiceGrpc.newBlockingStub(
            Grpc.newChannelBuilder(address, InsecureChannelCredentials.create()).build());
    String fingerprint = "5e".repeat(32);
    return (key, work) -> {
      ClaimResponse claim =
          stub.claim(
              ClaimRequest.newBuilder()
                  .setScope("charge")
                  .setKey(key)
                  .setFingerprint(fingerprint)
                  .setAttemptId(random(32))
                  .build());
      if (claim.getOutcome() != Outcome.OUTCOME_ACQUIRED) {
        return claim.getResult().getBody().toStringUtf8().replace("\"", "");
      }
      String value = work.get();
      Result.Builder result =
          Result.newBuilder().setBody(ByteString.copyFromUtf8('"' + value + '"'));
      stub.complete(
          CompleteRequest.newBuilder()
              .setScope("charge")
              .setKey(key)
              .setToken(claim.getToken())
              .setResult(result)
              .build());
      return value;
    };
  }

  private void call(String key) {
    String expected = (key + filler).substring(0, RESULT_BYTES);
    String result =
        charge.once(
            key,
            () -> {
              runs.incrementAndGet();
              return expected;
            });
    if (!result.equals(expected)) {
      throw new IllegalStateException("a call got the wrong result");
    }
  }

  private Map<String, Number> measure(int callers, double seconds)
      throws InterruptedException, ExecutionException {
    long began = System.nanoTime();
    Callable<List<Double>> caller =
        () -> {
          List<Double> own = new ArrayList<>();
          do {
            String key = random(32);
            long start = System.nanoTime();
            call(key);
            own.add((System.nanoTime() - start) / 1e6);
            recent.set((int) (keys.getAndIncrement() % KEYS_TO_RETRY), key);
          } while ((System.nanoTime() - began) / 1e9 < seconds);
          return own;
        };
    ExecutorService threads = Executors.newFixedThreadPool(callers);
    List<Future<List<Double>>> finished = threads.invokeAll(Collections.nCopies(callers, caller));
    double elapsed = (System.nanoTime() - began) / 1e9;
    threads.shutdown();
    List<Double> latencies = new ArrayList<>();
    for (Future<List<Double>> own : finished) {
      latencies.addAll(own.get());
    }
    Collections.sort(latencies);
    int calls = latencies.size();
    return Map.of(
        "calls",
        calls,
        "rate",
        calls / elapsed,
        "p50_ms",
        latencies.get(calls / 2),
        "p99_ms",
        latencies.get(calls * 99 / 100));
  }

  private void verify() {
    for (int i = 0; i < KEYS_TO_RETRY && recent.get(i) != null; i++) {
      call(recent.get(i));
    }
    if (runs.get() != keys.get()) {
      throw new IllegalStateException(keys + " keys led to " + runs + " runs");
    }
  }

  private static String random(int characters) {
    byte[] data = new byte[characters / 2];
    ThreadLocalRandom.current().nextBytes(data);
    return HexFormat.of().formatHex(data);
  }
}
