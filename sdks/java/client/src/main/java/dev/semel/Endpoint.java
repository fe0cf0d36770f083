package dev.semel;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.grpc.ChannelCredentials;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.TlsChannelCredentials;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.function.UnaryOperator;

/** The replicas' addresses with their credentials. */
final class Endpoint {
  private static final Metadata.Key<String> AUTHORIZATION =
      Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);

  final List<String> targets = new ArrayList<>();
  private final String token;
  private final boolean secure;
  private final String authority;
  private final String certificate;
  private final String key;

  /** Checks the settings, which are named as their SEMEL_* variables are, and empty if unset. */
  Endpoint(UnaryOperator<String> setting) {
    token = setting.apply("TOKEN");
    authority = setting.apply("TLS_CA");
    certificate = setting.apply("TLS_CERT");
    key = setting.apply("TLS_KEY");
    secure =
        switch (setting.apply("TLS").toLowerCase(Locale.ROOT)) {
          case "1", "true", "yes", "on" -> true;
          case "", "0", "false", "no", "off" -> !authority.isEmpty() || !certificate.isEmpty();
          default ->
              throw new InvalidArgumentException(
                  "SEMEL_TLS must be true or false: " + setting.apply("TLS"));
        };
    String address =
        setting.apply("ADDRESS").isEmpty() ? "127.0.0.1:50051" : setting.apply("ADDRESS");
    for (String part : address.replaceFirst("^ipv[46]:", "").split(",")) {
      String target = part.strip();
      if (!target.isEmpty()) {
        targets.add(target.contains("://") ? target : target.replaceFirst("^dns:", ""));
      }
    }
    if (targets.isEmpty() || address.matches("(http|grpc)s?://.*")) {
      throw new InvalidArgumentException(
          "the address must be host:port, such as 127.0.0.1:50051, not " + address);
    }
    if (certificate.isEmpty() != key.isEmpty()) {
      throw new InvalidArgumentException("the TLS certificate and its key must be set together");
    }
    if (!token.matches("[ -~]*")) {
      throw new InvalidArgumentException("the token must be printable ASCII");
    }
    targets.forEach(target -> dial(target, Runnable::run).shutdownNow());
  }

  Metadata headers() {
    Metadata headers = new Metadata();
    if (!token.isEmpty()) {
      headers.put(AUTHORIZATION, "Bearer " + token);
    }
    return headers;
  }

  /** Does not block. It reads the PEM files afresh, so a new channel picks up rotated ones. */
  ManagedChannel dial(String target, Executor callbacks) {
    try {
      return Grpc.newChannelBuilder(target, credentials())
          .executor(callbacks)
          .disableServiceConfigLookUp()
          .disableRetry()
          .defaultLoadBalancingPolicy("round_robin")
          // 10 s is the least that grpc-java allows.
          .keepAliveTime(10, TimeUnit.SECONDS)
          .keepAliveTimeout(3, TimeUnit.SECONDS)
          .build();
    } catch (IOException | RuntimeException fault) {
      String hint = secure ? " (TLS files are PEM, and the key is PKCS #8)" : "";
      throw new InvalidArgumentException("cannot connect to " + target + hint + ": " + fault);
    }
  }

  private ChannelCredentials credentials() throws IOException {
    if (!secure) {
      return InsecureChannelCredentials.create();
    }
    TlsChannelCredentials.Builder tls = TlsChannelCredentials.newBuilder();
    if (!authority.isEmpty()) {
      tls.trustManager(readPem(authority));
    }
    if (!certificate.isEmpty()) {
      tls.keyManager(readPem(certificate), readPem(key));
    }
    return tls.build();
  }

  private static InputStream readPem(String path) throws IOException {
    if (path.contains("-----BEGIN ")) { // The error of reading it would quote the key.
      throw new IOException("give the path of a PEM file, not its content");
    }
    return new ByteArrayInputStream(
        Files.readString(Path.of(path)).replace("\uFEFF", "").getBytes(UTF_8));
  }
}
