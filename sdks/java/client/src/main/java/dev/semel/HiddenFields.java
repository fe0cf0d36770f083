package dev.semel;

import com.fasterxml.jackson.annotation.JsonBackReference;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.databind.BeanDescription;
import com.fasterxml.jackson.databind.JsonMappingException;
import com.fasterxml.jackson.databind.SerializationConfig;
import com.fasterxml.jackson.databind.SerializerProvider;
import com.fasterxml.jackson.databind.introspect.BeanPropertyDefinition;
import com.fasterxml.jackson.databind.ser.BeanPropertyWriter;
import com.fasterxml.jackson.databind.ser.BeanSerializerModifier;
import com.fasterxml.jackson.databind.util.NameTransformer;
import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.stream.Collectors;

/**
 * Makes Jackson fail where it would leave out a field that is set, as with {@code @JsonIgnore}. Two
 * payloads that differ only there would be taken for one, and a result would replay without it.
 */
final class HiddenFields extends BeanSerializerModifier {
  private static final long serialVersionUID = 1;

  /** Jackson calls this after it has removed every property that is ignored. */
  @Override
  public List<BeanPropertyWriter> orderProperties(
      SerializationConfig config, BeanDescription bean, List<BeanPropertyWriter> writers) {
    Set<String> written =
        writers.stream().map(BeanPropertyWriter::getName).collect(Collectors.toSet());
    Set<String> shown = new HashSet<>();
    for (BeanPropertyDefinition property : bean.findProperties()) {
      if (written.contains(property.getName())) {
        shown.add(property.hasField() ? property.getField().getName() : property.getInternalName());
      }
    }
    if (bean.findAnyGetter() != null) {
      shown.add(bean.findAnyGetter().getName());
    }
    List<Field> hidden = new ArrayList<>();
    for (Class<?> type = bean.getBeanClass(); type != null; type = type.getSuperclass()) {
      for (Field field : type.getDeclaredFields()) {
        if (isState(field) && !shown.contains(field.getName())) {
          field.setAccessible(true);
          hidden.add(field);
        }
      }
    }
    if (hidden.isEmpty()) {
      return writers;
    }
    if (writers.isEmpty()) {
      throw new IllegalArgumentException(complaint(hidden.get(0)));
    }
    List<BeanPropertyWriter> checked = new ArrayList<>(writers);
    checked.add(new CheckingWriter(writers.get(0), hidden));
    return checked;
  }

  static boolean isState(Field field) {
    int modifiers = field.getModifiers();
    return !Modifier.isStatic(modifiers)
        && !Modifier.isTransient(modifiers)
        && !field.isSynthetic()
        && !field.isAnnotationPresent(JsonBackReference.class);
  }

  private static String complaint(Field field) {
    return "JSON would leave out "
        + field.getDeclaringClass().getSimpleName()
        + "."
        + field.getName()
        + ": make it transient if a retry can do without it";
  }

  /**
   * Stands among an object's properties, writes nothing, and fails unless the hidden fields are
   * null.
   */
  private static final class CheckingWriter extends BeanPropertyWriter {
    private static final long serialVersionUID = 1;
    private final transient List<Field> hidden;

    CheckingWriter(BeanPropertyWriter first, List<Field> hidden) {
      super(first);
      this.hidden = hidden;
    }

    @Override
    public BeanPropertyWriter rename(NameTransformer transformer) {
      return this;
    }

    @Override
    public void serializeAsField(Object bean, JsonGenerator out, SerializerProvider provider)
        throws Exception {
      for (Field field : hidden) {
        if (field.get(bean) != null) {
          throw JsonMappingException.from(out, complaint(field));
        }
      }
    }
  }
}
