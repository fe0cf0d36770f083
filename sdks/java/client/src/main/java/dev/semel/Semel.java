package dev.semel;

import com.fasterxml.jackson.core.type.TypeReference;
import com.fasterxml.jackson.databind.Module;
import dev.semel.v1.LookupRequest;
import dev.semel.v1.Operation;
import dev.semel.v1.Source;
import java.lang.System.Logger.Level;
import java.lang.reflect.Type;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import javax.sql.DataSource;

/**
 * Runs an operation once for each idempotency key, and gives every retry the first result. Make one
 * client and share it: calls that overlap travel together.
 */
public final class Semel implements AutoCloseable {
  /** The release of Semel that this client belongs to. */
  public static final String VERSION = "0.3.0";

  final String namespace;
  final long timeout;
  final long recordTimeout;
  final Json json;
  final Replicas replicas;
  final Backlog backlog;
  // Logging may have shut down by the time that this runs.
  private final Thread exitHook =
      new Thread(() -> drain().forEach(System.err::println), "semel-exit");

  private Semel(Builder builder) {
    String named = builder.setting("NAMESPACE");
    namespace = named.isEmpty() ? "default" : named;
    timeout = builder.timeout.toNanos();
    recordTimeout = builder.recordTimeout.toNanos();
    json = new Json(builder.modules);
    replicas = new Replicas(new Endpoint(builder::setting));
    backlog = new Backlog(replicas, timeout, Backlog.MOST_BYTES);
    Runtime.getRuntime().addShutdownHook(exitHook);
  }

  /** What is not set comes from the SEMEL_* variables. */
  public static Builder builder() {
    return new Builder();
  }

  /** The key that {@link Attempt#downstreamKey} gives, for a scope as `semel lookup` shows it. */
  public static String downstreamKey(String namespace, String wireScope, String key, String step) {
    return new Name(namespace.isEmpty() ? "default" : namespace, wireScope, key)
        .downstreamKey(step);
  }

  /**
   * Runs the work for the first call with a key, and returns its result to every retry. Use {@code
   * Void.class} for work that has none.
   *
   * @throws CancellationException if the thread is interrupted before the work begins
   */
  public <T, E extends Exception> T once(Request request, Class<T> type, Work<T, E> work) throws E {
    return run(prepare(request, type), work);
  }

  /** The same, for a generic result such as a list. */
  public <T, E extends Exception> T once(Request request, TypeReference<T> type, Work<T, E> work)
      throws E {
    return run(prepare(request, type.getType()), work);
  }

  /**
   * After an attempt that may have acted, this asks the reconciler, and runs the work only if
   * nothing happened.
   */
  public <T, E extends Exception> T onceReconciled(
      Request request, Class<T> type, Reconciler<T, E> reconciler, Work<T, E> work) throws E {
    SpringTransactions.refuseIfOpen();
    Execution<T> execution = prepare(request, type);
    if (!execution.claimToReconcile(false)) {
      return execution.replay();
    }
    T found;
    try {
      found =
          execution.attempt().previousUnknown()
              ? reconciler.find(execution.attempt()).orElse(null)
              : null;
    } catch (Throwable error) {
      // An error while finding out says nothing of what the earlier attempt did.
      execution.doubt(execution.results.classify(error).getMessage());
      throw error;
    }
    if (found == null) {
      return runGranted(execution, work);
    }
    execution.returned(found);
    execution.complete(found, Source.SOURCE_RECONCILED);
    return found;
  }

  /**
   * Begins a transaction in PostgreSQL, MySQL or MariaDB, hands it to the work, and commits it
   * together with a receipt that holds the result. So the work's rows are committed once, wherever
   * the process dies. An error rolls the work back, and a retry then runs it again unless the error
   * is final. {@link Receipt#createTable} makes the table.
   */
  public <T, E extends Exception> T onceInTransaction(
      DataSource database, Request request, Class<T> type, TransactionWork<T, E> work) throws E {
    Receipt<T> receipt = new Receipt<>(prepare(request, type), database);
    return receipt.claim(null) ? receipt.run(work) : receipt.replay();
  }

  /** The same, for a generic result such as a list. */
  public <T, E extends Exception> T onceInTransaction(
      DataSource database, Request request, TypeReference<T> type, TransactionWork<T, E> work)
      throws E {
    Receipt<T> receipt = new Receipt<>(prepare(request, type.getType()), database);
    return receipt.claim(null) ? receipt.run(work) : receipt.replay();
  }

  /** For a framework that takes a call's steps by itself. Nothing is sent yet. */
  public <T> Execution<T> prepare(Request request, Type resultType) {
    return new Execution<>(this, request, resultType);
  }

  /** Reads a key that nothing uses, and throws unless Semel answers within the time. */
  public void ping(Duration within) {
    LookupRequest.Builder lookup =
        LookupRequest.newBuilder().setNamespace(namespace).setScope("semel.ping").setKey("ping");
    Call.start(replicas, Operation.newBuilder().setLookup(lookup).build(), within.toNanos())
        .reply();
  }

  /** Counts what the client has yet to tell Semel, for your metrics. */
  public Unrecorded unrecorded() {
    return backlog.counts();
  }

  /**
   * Waits up to the record timeout for results that are not yet stored, and logs an error for each
   * that it abandons. The JVM's exit does the same for a client that is still open. A later call
   * connects again, so work that is still running does not lose its result.
   */
  @Override
  public void close() {
    drain().forEach(line -> Loop.LOG.log(Level.ERROR, line));
    replicas.loop.execute(replicas::disconnect);
    try {
      Runtime.getRuntime().removeShutdownHook(exitHook);
    } catch (IllegalStateException exiting) {
      Loop.LOG.log(Level.TRACE, "The JVM is already exiting", exiting);
    }
  }

  private List<String> drain() {
    return backlog.drain(recordTimeout);
  }

  private static <T, E extends Exception> T run(Execution<T> execution, Work<T, E> work) throws E {
    SpringTransactions.refuseIfOpen();
    return execution.claim() ? runGranted(execution, work) : execution.replay();
  }

  private static <T, E extends Exception> T runGranted(Execution<T> execution, Work<T, E> work)
      throws E {
    T value;
    try {
      value = work.run(execution.attempt());
    } catch (Throwable error) {
      execution.fail(error);
      throw error;
    }
    execution.returned(value);
    execution.complete(value);
    return value;
  }

  /** Says how to reach Semel. A null leaves a setting as it is. */
  public static final class Builder {
    private final Map<String, String> settings = new HashMap<>();
    private final List<Module> modules = new ArrayList<>();
    private Map<String, String> environment = System.getenv();
    private Duration timeout = Duration.ofSeconds(10);
    private Duration recordTimeout = Duration.ofSeconds(60);

    private Builder() {}

    /** host:port, or several of those separated by commas. SEMEL_ADDRESS, or 127.0.0.1:50051. */
    public Builder address(String address) {
      return set("ADDRESS", address);
    }

    /** One that the server has configured. SEMEL_NAMESPACE, or "default". */
    public Builder namespace(String namespace) {
      return set("NAMESPACE", namespace);
    }

    /** The bearer token. SEMEL_TOKEN. */
    public Builder token(String token) {
      return set("TOKEN", token);
    }

    /** TLS alone trusts the JVM's root certificates. SEMEL_TLS. */
    public Builder tls(Boolean tls) {
      return set("TLS", tls);
    }

    /** A PEM file of the authorities to trust, which turns TLS on. SEMEL_TLS_CA. */
    public Builder tlsCa(Path authority) {
      return set("TLS_CA", authority);
    }

    /** PEM files for mutual TLS. SEMEL_TLS_CERT and SEMEL_TLS_KEY. */
    public Builder tlsCertificate(Path certificate, Path key) {
      return set("TLS_CERT", certificate).set("TLS_KEY", key);
    }

    /** Bounds a call with all its resends, apart from its wait. 10 s by default. */
    public Builder timeout(Duration timeout) {
      this.timeout = positive("timeout", timeout, this.timeout);
      return this;
    }

    /** How long a caller, or a close, waits for a result to be stored. 60 s by default. */
    public Builder recordTimeout(Duration recordTimeout) {
      this.recordTimeout = positive("recordTimeout", recordTimeout, this.recordTimeout);
      return this;
    }

    /** Teaches Jackson more types of payload, result and checkpoint. */
    public Builder jacksonModule(Module module) {
      modules.add(module);
      return this;
    }

    /** Reads the SEMEL_* variables from here, in place of the process's own. */
    public Builder environment(Map<String, String> environment) {
      this.environment = Map.copyOf(environment);
      return this;
    }

    /** Checks the settings. The client connects on its first call. */
    public Semel build() {
      return new Semel(this);
    }

    private Builder set(String name, Object value) {
      if (value != null) {
        settings.put(name, value.toString());
      }
      return this;
    }

    private String setting(String name) {
      return settings.getOrDefault(name, environment.getOrDefault("SEMEL_" + name, "")).strip();
    }

    private static Duration positive(String name, Duration given, Duration otherwise) {
      if (given != null && (given.isNegative() || given.isZero())) {
        throw new InvalidArgumentException(name + " must be positive");
      }
      return given == null ? otherwise : given;
    }
  }
}
