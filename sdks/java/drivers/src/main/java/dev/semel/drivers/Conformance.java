package dev.semel.drivers;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.annotation.JsonIgnore;
import com.fasterxml.jackson.core.type.TypeReference;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.json.JsonMapper;
import dev.semel.Attempt;
import dev.semel.FinalException;
import dev.semel.OnUnknown;
import dev.semel.Receipt;
import dev.semel.Reconciler;
import dev.semel.Request;
import dev.semel.RetryableException;
import dev.semel.Semel;
import dev.semel.SemelException;
import dev.semel.StoredException;
import dev.semel.UnrecordedException;
import dev.semel.Work;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.net.URI;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.time.Duration;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CancellationException;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.locks.LockSupport;
import java.util.logging.LogManager;
import javax.sql.DataSource;
import org.mariadb.jdbc.MariaDbDataSource;
import org.postgresql.ds.PGSimpleDataSource;

/** The Java client's driver. sdks/conformance/README.md has the protocol. */
public final class Conformance {
  private static final ObjectMapper JSON =
      JsonMapper.builder().enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS).build();
  private static final PrintStream OUT = new PrintStream(System.out, true, UTF_8);
  private static final Object NOTHING_HAPPENED = new Object();

  private final String name;
  private final BlockingQueue<JsonNode> commands = new LinkedBlockingQueue<>();
  private Thread thread;

  private Conformance(String name) {
    this.name = name;
  }

  public static void main(String[] arguments) throws IOException {
    LogManager.getLogManager().reset();
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    Map<String, Conformance> calls = new HashMap<>();
    Semel client = null;
    SemelException refusal = null;
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      JsonNode command = JSON.readTree(line);
      Conformance call = new Conformance(command.path("call").asText());
      switch (command.path("do").asText()) {
        case "open" -> {
          try {
            client = open(command);
          } catch (SemelException refused) {
            client = null;
            refusal = refused;
          }
        }
        case "close" -> {
          if (client != null) {
            client.close();
          }
          call.say("closed", Map.of());
        }
        case "once" -> {
          calls.put(call.name, call);
          if (client == null) {
            call.say("raised", describe(refusal));
          } else {
            call.start(client, command);
          }
        }
        case "derive_key" -> {
          String key =
              Semel.downstreamKey(
                  command.path("namespace").asText(),
                  command.path("scope").asText(),
                  command.path("key").asText(),
                  command.path("step").asText());
          call.say("downstream_key", Map.of("key", key));
        }
        case "cancel" -> calls.get(call.name).thread.interrupt();
        default -> calls.get(call.name).commands.add(command);
      }
    }
  }

  private static Semel open(JsonNode command) {
    return Semel.builder()
        .environment(
            JSON.convertValue(command.get("env"), new TypeReference<Map<String, String>>() {}))
        .timeout(millis(command, "timeout_ms"))
        .recordTimeout(millis(command, "record_timeout_ms"))
        .build();
  }

  private void start(Semel client, JsonNode once) {
    thread =
        new Thread(
            () -> {
              try {
                say("returned", Map.of("value", write(run(client, once))));
              } catch (SQLException | RuntimeException error) {
                say("raised", describe(error));
              }
            });
    thread.setDaemon(true);
    thread.start();
  }

  private Object run(Semel client, JsonNode once) throws SQLException {
    Request.Builder request =
        Request.builder(once.path("operation").asText())
            .scope(once.path("scope").asText())
            .key(once.path("key").asText())
            .payload(read(once, "payload"))
            .lease(millis(once, "lease_ms"))
            .waitUpTo(millis(once, "wait_ms"));
    once.path("labels")
        .properties()
        .forEach(label -> request.label(label.getKey(), label.getValue().asText()));
    if (once.has("receipt")) {
      DataSource database = database(URI.create(once.get("receipt").asText()));
      Receipt.createTable(database);
      return client.onceInTransaction(
          database,
          request.build(),
          Object.class,
          (connection, attempt) -> obey("work", attempt, connection));
    }
    Work<Object, SQLException> work = attempt -> obey("work", attempt, null);
    String onUnknown = once.path("on_unknown").asText().toUpperCase(Locale.ROOT);
    if (onUnknown.equals("RECONCILE")) {
      Reconciler<Object, SQLException> reconciler =
          attempt ->
              Optional.of(obey("reconcile", attempt, null))
                  .filter(found -> found != NOTHING_HAPPENED);
      return client.onceReconciled(request.build(), Object.class, reconciler, work);
    }
    return client.once(request.onUnknown(OnUnknown.valueOf(onUnknown)).build(), Object.class, work);
  }

  private static DataSource database(URI url) throws SQLException {
    String place =
        "://"
            + url.getHost()
            + ":"
            + url.getPort()
            + url.getPath()
            + "?user="
            + url.getUserInfo().replace(":", "&password=");
    if (url.getScheme().equals("mysql")) {
      return new MariaDbDataSource("jdbc:mariadb" + place);
    }
    var postgres = new PGSimpleDataSource();
    postgres.setUrl("jdbc:postgresql" + place);
    return postgres;
  }

  /** The work or the reconciler, which does what later commands say. */
  private Object obey(String event, Attempt attempt, Connection connection) throws SQLException {
    Map<String, Object> began =
        new HashMap<>(
            Map.of("attempt", attempt.number(), "previous_unknown", attempt.previousUnknown()));
    attempt.checkpoint(Object.class).ifPresent(saved -> began.put("checkpoint", write(saved)));
    say(event, began);
    while (true) {
      JsonNode command = next();
      switch (command.path("do").asText()) {
        case "return" -> {
          return read(command, "value");
        }
        case "return_unstorable" -> {
          return new Unstorable("paid", "a secret");
        }
        case "nothing_happened" -> {
          return NOTHING_HAPPENED;
        }
        case "raise" -> throw raised(command);
        case "stop" -> throw new CancellationException();
        case "sql" -> {
          try (Statement statement = connection.createStatement()) {
            statement.execute(command.path("statement").asText());
          }
          say("executed", Map.of());
        }
        case "downstream_key" ->
            say(
                "downstream_key",
                Map.of("key", attempt.downstreamKey(command.path("step").asText())));
        case "await_lease_lost" -> {
          while (!attempt.leaseLost()) {
            LockSupport.parkNanos(10_000_000);
          }
          say("lease_lost", Map.of());
        }
        case "checkpoint" -> {
          try {
            attempt.saveCheckpoint(read(command, "value"));
            say("saved", Map.of());
          } catch (SemelException refused) {
            say("not_saved", describe(refused));
          }
        }
        default -> throw new AssertionError("no such command: " + command);
      }
    }
  }

  private record Unstorable(String status, @JsonIgnore String secret) {}

  /** The work goes on reading commands after a cancellation, and leaves its thread interrupted. */
  private JsonNode next() {
    try {
      return commands.take();
    } catch (InterruptedException cancelled) {
      JsonNode command = next();
      Thread.currentThread().interrupt();
      return command;
    }
  }

  private static RuntimeException raised(JsonNode command) {
    return switch (command.path("kind").asText()) {
      case "final" ->
          new FinalException(
              "CardDeclined",
              command.path("message").asText(),
              JSON.convertValue(
                  read(command, "data"), new TypeReference<Map<String, Object>>() {}));
      case "retryable" -> new RetryableException("a secret");
      default -> new IllegalStateException("a secret");
    };
  }

  private static Map<String, Object> describe(Throwable error) {
    if (error instanceof UnrecordedException unrecorded) {
      return Map.of(
          "error",
          describe(error.getCause()).get("error"),
          "unrecorded",
          true,
          "value",
          write(unrecorded.value()));
    }
    if (error instanceof CancellationException) {
      return Map.of("error", "Cancelled");
    }
    if (error instanceof FinalException || !(error instanceof SemelException)) {
      return Map.of("error", "WorkError");
    }
    if (error instanceof StoredException stored) {
      return Map.of(
          "error",
          "StoredError",
          "type",
          stored.typeName(),
          "message",
          stored.getMessage(),
          "data",
          write(stored.data()));
    }
    return Map.of(
        "error",
        error.getClass().getSimpleName().replace("Exception", "Error"),
        "message",
        error.getMessage());
  }

  private static Duration millis(JsonNode command, String field) {
    return command.hasNonNull(field) ? Duration.ofMillis(command.get(field).asLong()) : null;
  }

  private static Object read(JsonNode command, String field) {
    try {
      return JSON.readValue(command.path(field).asText(), Object.class);
    } catch (IOException malformed) {
      throw new UncheckedIOException(malformed);
    }
  }

  private static String write(Object value) {
    try {
      return JSON.writeValueAsString(value);
    } catch (IOException unfit) {
      throw new UncheckedIOException(unfit);
    }
  }

  private void say(String event, Map<String, Object> fields) {
    Map<String, Object> line = new HashMap<>(fields);
    line.put("call", name);
    line.put("event", event);
    OUT.println(write(line));
  }
}
