package dev.semel;

import static java.nio.charset.StandardCharsets.UTF_8;

import dev.semel.v1.ClaimRequest;
import dev.semel.v1.CompleteRequest;
import dev.semel.v1.FailRequest;
import dev.semel.v1.Operation;
import dev.semel.v1.RenewRequest;
import java.nio.ByteBuffer;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.UUID;

/** Identifies a record as the service sees it. docs/reference/client-formats.md has the formats. */
record Name(String namespace, String scope, String key) {
  static Name of(String namespace, String operation, String account, String key) {
    String escaped = operation.replace("%", "%25").replace(":", "%3A");
    return new Name(namespace, account.isEmpty() ? escaped : escaped + ":" + account, key);
  }

  static byte[] sha256(byte[] data) {
    try {
      return MessageDigest.getInstance("SHA-256").digest(data);
    } catch (NoSuchAlgorithmException impossible) {
      throw new IllegalStateException(impossible);
    }
  }

  String downstreamKey(String step) {
    byte[] id = digest("semel.downstream.v1", namespace, scope, key, step);
    id[6] = (byte) (id[6] & 0x0f | 0x80);
    id[8] = (byte) (id[8] & 0x3f | 0x80);
    ByteBuffer bits = ByteBuffer.wrap(id);
    return new UUID(bits.getLong(), bits.getLong()).toString();
  }

  byte[] receiptId() {
    return digest("semel.receipt.v1", namespace, scope, key);
  }

  Operation claim(ClaimRequest.Builder request) {
    return Operation.newBuilder()
        .setClaim(request.setNamespace(namespace).setScope(scope).setKey(key))
        .build();
  }

  Operation renew(RenewRequest.Builder request) {
    return Operation.newBuilder()
        .setRenew(request.setNamespace(namespace).setScope(scope).setKey(key))
        .build();
  }

  Operation complete(CompleteRequest.Builder request) {
    return Operation.newBuilder()
        .setComplete(request.setNamespace(namespace).setScope(scope).setKey(key))
        .build();
  }

  Operation fail(FailRequest.Builder request) {
    return Operation.newBuilder()
        .setFail(request.setNamespace(namespace).setScope(scope).setKey(key))
        .build();
  }

  /** Shows a hash in place of the key, as the server's logs and `semel hash` do. */
  @Override
  public String toString() {
    String hash = HexFormat.of().formatHex(sha256(key.getBytes(UTF_8)), 0, 8);
    return "the key with hash " + hash + " in scope " + Fingerprint.quote(scope);
  }

  /** Hashes each part after its length, so that no two lists of parts give the same input. */
  private static byte[] digest(String... parts) {
    List<byte[]> encoded = Arrays.stream(parts).map(part -> part.getBytes(UTF_8)).toList();
    ByteBuffer data = ByteBuffer.allocate(encoded.stream().mapToInt(part -> 4 + part.length).sum());
    encoded.forEach(part -> data.putInt(part.length).put(part));
    return sha256(data.array());
  }
}
