package dev.semel;

import com.fasterxml.jackson.annotation.JsonAutoDetect;
import com.fasterxml.jackson.annotation.PropertyAccessor;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JavaType;
import com.fasterxml.jackson.databind.JsonSerializer;
import com.fasterxml.jackson.databind.Module;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.SerializationFeature;
import com.fasterxml.jackson.databind.SerializerProvider;
import com.fasterxml.jackson.databind.cfg.JsonNodeFeature;
import com.fasterxml.jackson.databind.json.JsonMapper;
import com.fasterxml.jackson.databind.module.SimpleModule;
import com.fasterxml.jackson.datatype.jdk8.Jdk8Module;
import com.fasterxml.jackson.datatype.jsr310.JavaTimeModule;
import java.io.IOException;
import java.lang.reflect.Type;
import java.time.OffsetDateTime;
import java.time.ZonedDateTime;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/** Turns values into JSON and back, exactly or not at all. */
final class Json {
  private final ObjectMapper values;
  // Writes equal values alike in every process: a set in order, and a time as its instant.
  private final ObjectMapper payloads;

  Json(List<Module> modules) {
    values = mapper().addModules(modules).build();
    SimpleModule alike = new SimpleModule("semel-payloads");
    write(alike, Set.class, this::inOrder);
    write(alike, OffsetDateTime.class, OffsetDateTime::toInstant);
    write(alike, ZonedDateTime.class, ZonedDateTime::toInstant);
    payloads = mapper().addModule(alike).addModules(modules).build();
  }

  JavaType type(Type type) {
    return values.constructType(type);
  }

  String fingerprint(Object payload) throws IOException {
    return Fingerprint.of(payloads.writeValueAsString(payload));
  }

  byte[] write(Object value) throws IOException {
    return values.writeValueAsBytes(value);
  }

  /** Returns the value's JSON, if that is seen to give the value back. */
  byte[] writeExactly(Object value, JavaType type) throws IOException {
    byte[] json =
        value == null
            ? write(null)
            : values
                .writerFor(
                    type.isContainerType() || type.isReferenceType()
                        ? type
                        : type(value.getClass()))
                .writeValueAsBytes(value);
    Object rebuilt = read(json, type);
    if (!Objects.deepEquals(value, rebuilt) && !isAlike(value, rebuilt)) {
      throw new IOException("its JSON does not give it back as a " + type.toCanonical());
    }
    return json;
  }

  <T> T read(byte[] json, JavaType type) throws IOException {
    return values.readValue(json, type);
  }

  /** For classes with no `equals`, and numbers whose type is not declared. */
  private boolean isAlike(Object value, Object rebuilt) throws IOException {
    if (value == null || rebuilt == null) {
      return false;
    }
    boolean plain = value instanceof Map || value instanceof Iterable || value instanceof Number;
    return (plain || value.getClass() == rebuilt.getClass())
        && canonical(value).equals(canonical(rebuilt));
  }

  private String canonical(Object value) throws IOException {
    return Fingerprint.canonical(payloads.writeValueAsString(value));
  }

  private Object inOrder(Set<?> set) throws IOException {
    List<String> items = new ArrayList<>();
    for (Object item : set) {
      items.add(canonical(item));
    }
    items.sort(Fingerprint::compareCodePoints);
    return values.readTree("[" + String.join(",", items) + "]");
  }

  private interface Substitute<T> {
    Object of(T value) throws IOException;
  }

  private static <T> void write(SimpleModule module, Class<T> type, Substitute<T> substitute) {
    module.addSerializer(
        type,
        new JsonSerializer<T>() {
          @Override
          public void serialize(T value, JsonGenerator out, SerializerProvider provider)
              throws IOException {
            provider.defaultSerializeValue(substitute.of(value), out);
          }
        });
  }

  private static JsonMapper.Builder mapper() {
    return JsonMapper.builder()
        .addModules(new Jdk8Module(), new JavaTimeModule())
        .addModule(new SimpleModule("semel-fields").setSerializerModifier(new HiddenFields()))
        .visibility(PropertyAccessor.FIELD, JsonAutoDetect.Visibility.ANY)
        .enable(
            DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS,
            DeserializationFeature.FAIL_ON_NULL_FOR_PRIMITIVES,
            DeserializationFeature.FAIL_ON_TRAILING_TOKENS)
        // A deploy may have removed a field, so an unknown one is no error.
        .disable(
            DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES,
            DeserializationFeature.ACCEPT_FLOAT_AS_INT,
            DeserializationFeature.ADJUST_DATES_TO_CONTEXT_TIME_ZONE)
        .enable(SerializationFeature.WRITE_DATES_WITH_ZONE_ID)
        .disable(
            SerializationFeature.WRITE_DATES_AS_TIMESTAMPS,
            SerializationFeature.WRITE_DURATIONS_AS_TIMESTAMPS)
        .disable(JsonNodeFeature.STRIP_TRAILING_BIGDECIMAL_ZEROES);
  }
}
