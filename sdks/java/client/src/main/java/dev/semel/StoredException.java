package dev.semel;

import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;

/** The operation failed for good. Every retry gets the same type name, message and data. */
public class StoredException extends SemelException {
  private static final long serialVersionUID = 1;
  private final String typeName;
  private final LinkedHashMap<String, Object> data;

  StoredException(String typeName, String message, Map<String, ?> data) {
    super(Objects.requireNonNullElse(message, ""));
    this.typeName = Objects.requireNonNullElse(typeName, "Error");
    this.data = data == null ? new LinkedHashMap<>() : new LinkedHashMap<>(data);
  }

  /** The kind of failure, such as "CardDeclined". */
  public String typeName() {
    return typeName;
  }

  /** The details that the work gave. */
  public Map<String, Object> data() {
    return Collections.unmodifiableMap(data);
  }
}
