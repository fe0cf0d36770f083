package dev.semel;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.annotation.JsonIgnore;
import com.fasterxml.jackson.core.type.TypeReference;
import dev.semel.v1.FailureKind;
import dev.semel.v1.Result;
import java.lang.reflect.Type;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.time.Instant;
import java.time.OffsetDateTime;
import java.time.ZoneOffset;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import org.junit.jupiter.api.Test;

/** How Java's own types are fingerprinted, stored and replayed. */
class ValuesTest {
  private static final Json JSON = new Json(List.of());

  record Charge(
      BigInteger id, BigDecimal fee, OffsetDateTime at, Optional<String> note, Set<String> tags) {}

  record Refund(int cents, @JsonIgnore String charge) {}

  static class Entity {
    private String id = "ch_1";
    private transient String trace = UUID.randomUUID().toString();
  }

  static class Premium extends Entity {
    private int points = 5;
  }

  static class Declined extends Exception {
    private static final long serialVersionUID = 1;

    Declined(String message) {
      super(message);
    }
  }

  private static Request.Builder request() {
    return Request.builder("charge").scope("").key("k").payload(1);
  }

  private static String fingerprint(Object payload) {
    return request().payload(payload).build().fingerprint(JSON);
  }

  private static <T> Results<T> results(Type type) {
    return new Results<>(
        JSON,
        type,
        new Name("default", "charge", "k"),
        request().finalOn(Declined.class).retryOn(Exception.class).build());
  }

  private static <T> T replayed(T value, Type type) {
    Results<T> results = results(type);
    return results.replay(results.store(value));
  }

  @Test
  void numbersAndTimesReplayExactly() {
    var charge =
        new Charge(
            BigInteger.TWO.pow(80),
            new BigDecimal("0.1000000000000000000000010"),
            OffsetDateTime.parse("2030-01-02T03:04:05.000000006+05:30"),
            Optional.empty(),
            Set.of("a", "b"));
    assertEquals(charge, replayed(charge, Charge.class));
    assertEquals(
        List.of(charge), replayed(List.of(charge), new TypeReference<List<Charge>>() {}.getType()));
    assertEquals(new BigDecimal("1.10"), replayed(new BigDecimal("1.10"), Object.class));
  }

  @Test
  void aResultThatWouldComeBackDifferentIsOmitted() {
    assertEquals("ch_1", replayed(new Entity(), Entity.class).id);
    assertThrows(ResultOmittedException.class, () -> replayed(new Premium(), Entity.class));
    assertThrows(ResultOmittedException.class, () -> replayed(new Entity(), Object.class));
    assertThrows(ResultOmittedException.class, () -> replayed(new Refund(1, "ch_1"), Refund.class));
  }

  @Test
  void aPayloadThatJsonWouldCutShortIsRefused() {
    assertEquals(fingerprint(Map.of("cents", 1)), fingerprint(new Refund(1, null)));
    assertTrue(
        assertThrows(InvalidArgumentException.class, () -> fingerprint(new Refund(1, "ch_2")))
            .getMessage()
            .contains("Refund.charge"));
    assertThrows(InvalidArgumentException.class, () -> fingerprint("half \ud83d"));
    assertNotEquals(fingerprint(new Entity()), fingerprint(new Premium()));
  }

  @Test
  void equalPayloadsMatchInEveryProcess() {
    assertEquals(fingerprint(new Entity()), fingerprint(new Entity()));
    assertEquals(
        fingerprint(List.of("a", "b")), fingerprint(new LinkedHashSet<>(List.of("b", "a"))));
    assertEquals(
        fingerprint(Instant.EPOCH), fingerprint(Instant.EPOCH.atOffset(ZoneOffset.ofHours(2))));
    assertEquals(
        fingerprint(Map.of("a", 100)),
        request().jsonPayload("\uFEFF{ \"a\": 1e2 }\r\n").build().fingerprint(JSON));
  }

  @Test
  void aFinalErrorReplaysAsItsOwnClass() {
    Results<String> results = results(String.class);
    Result stored = results.classify(new Declined("no funds")).getResult();
    assertEquals(
        "no funds", assertThrows(Declined.class, () -> results.replay(stored)).getMessage());
  }

  @Test
  void aMarkDecidesOnlyTheInnermostCall() {
    var harmless = new RetryableException("not sent");
    assertEquals(
        FailureKind.FAILURE_KIND_RETRYABLE, results(String.class).classify(harmless).getKind());
    assertEquals(
        FailureKind.FAILURE_KIND_UNKNOWN, results(String.class).classify(harmless).getKind());
  }
}
