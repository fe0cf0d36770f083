package dev.semel.spring;

import dev.semel.Execution;
import dev.semel.Request;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.lang.reflect.Type;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import java.util.regex.Pattern;
import org.springframework.beans.factory.BeanFactory;
import org.springframework.boot.convert.DurationStyle;
import org.springframework.context.expression.BeanFactoryResolver;
import org.springframework.context.expression.MethodBasedEvaluationContext;
import org.springframework.core.DefaultParameterNameDiscoverer;
import org.springframework.core.GenericTypeResolver;
import org.springframework.core.ParameterNameDiscoverer;
import org.springframework.core.annotation.AnnotatedElementUtils;
import org.springframework.expression.EvaluationContext;
import org.springframework.expression.Expression;
import org.springframework.expression.spel.SpelNode;
import org.springframework.expression.spel.ast.VariableReference;
import org.springframework.expression.spel.standard.SpelExpression;
import org.springframework.expression.spel.standard.SpelExpressionParser;
import org.springframework.transaction.annotation.AnnotationTransactionAttributeSource;
import org.springframework.util.ClassUtils;

/** A method's {@link Idempotent} annotation, checked at start. It makes each call's request. */
final class IdempotentMethod {
  private static final SpelExpressionParser PARSER = new SpelExpressionParser();
  private static final ParameterNameDiscoverer NAMES = new DefaultParameterNameDiscoverer();
  // Objects from these packages differ between a delivery and its retry.
  private static final Pattern ENVELOPES =
      Pattern.compile(
          "(jakarta\\.(jms|servlet)|org\\.apache\\.kafka|com\\.rabbitmq|io\\.grpc|org\\.springframework\\.(messaging|kafka|amqp|web|security))\\..*");

  final Type resultType;
  final boolean hasReceipt;
  private final Method method;
  private final Idempotent settings;
  private final List<String> parameters;
  private final Expression scope;
  private final Expression key;
  private final Expression payload;
  private final Map<String, Expression> labels = new HashMap<>();
  private final Duration lease;
  private final Duration wait;
  private final Duration retention;

  IdempotentMethod(Method method, Class<?> beanClass) {
    this.method = method;
    settings =
        Objects.requireNonNull(
            AnnotatedElementUtils.findMergedAnnotation(method, Idempotent.class));
    resultType = GenericTypeResolver.resolveType(method.getGenericReturnType(), beanClass);
    hasReceipt = settings.receipt();
    String[] names = NAMES.getParameterNames(method);
    require(names != null, "compile with -parameters, since its parameters have no names");
    parameters = List.of(names);
    require(
        (method.getModifiers() & (Modifier.PRIVATE | Modifier.STATIC | Modifier.FINAL)) == 0,
        "Spring cannot intercept a private, static or final method");
    require(
        Execution.isFinishedValue(method.getReturnType()),
        "its work is not finished when it returns a " + method.getReturnType().getSimpleName());
    require(
        settings.onUnknown().length == (hasReceipt ? 0 : 1),
        "give either receipt = true, or onUnknown = RETRY or HOLD");
    require(
        !hasReceipt
            || new AnnotationTransactionAttributeSource(false)
                    .getTransactionAttribute(method, beanClass)
                != null,
        "a receipt needs @Transactional");
    require(
        !settings.key().isBlank() && !settings.operation().isBlank(),
        "give a key and an operation");
    scope = settings.scope().isEmpty() ? null : parse(settings.scope());
    key = parse(settings.key());
    payload = settings.payload().isEmpty() ? null : parse(settings.payload());
    for (Class<?> type : method.getParameterTypes()) {
      require(
          payload != null || !ENVELOPES.matcher(type.getName()).matches(),
          "give a payload, since a " + type.getSimpleName() + " differs on every retry");
    }
    for (String label : settings.labels()) {
      String[] parts = label.split("=", 2);
      require(parts.length == 2, "write a label as \"order=#order.id\", not \"" + label + "\"");
      labels.put(parts[0].strip(), parse(parts[1]));
    }
    lease = duration(settings.lease());
    wait = duration(settings.waitUpTo());
    retention = duration(settings.retention());
  }

  Request request(Object target, Object[] arguments, BeanFactory beans) {
    var context = new MethodBasedEvaluationContext(target, method, arguments, NAMES);
    context.setBeanResolver(new BeanFactoryResolver(beans));
    Request.Builder request =
        Request.builder(settings.operation())
            .scope(scope == null ? "" : text("scope", scope, context))
            .key(text("key", key, context))
            .payload(payload == null ? byName(arguments) : payload.getValue(context))
            .lease(lease)
            .waitUpTo(wait)
            .retention(retention);
    labels.forEach(
        (name, value) -> request.label(name, Objects.toString(value.getValue(context), "")));
    Arrays.stream(settings.onUnknown()).forEach(request::onUnknown);
    Arrays.stream(settings.finalOn()).forEach(request::finalOn);
    Arrays.stream(settings.retryOn()).forEach(request::retryOn);
    return request.build();
  }

  /**
   * An argument's class counts unless it is the declared one, as two commands may have equal
   * fields.
   */
  private Map<String, Object> byName(Object[] arguments) {
    Map<String, Object> named = new HashMap<>();
    Class<?>[] declared = method.getParameterTypes();
    for (int i = 0; i < arguments.length; i++) {
      Object value = arguments[i];
      boolean plain =
          value == null
              || value instanceof Map
              || value instanceof Iterable
              || value instanceof Enum
              || value.getClass().getName().startsWith("java.")
              || ClassUtils.getUserClass(value) == declared[i];
      named.put(
          parameters.get(i),
          plain
              ? value
              : Map.of(
                  "__class__", ClassUtils.getUserClass(value).getSimpleName(), "__value__", value));
    }
    return named;
  }

  /**
   * An empty account would share its keys with every other, and most objects print differently each
   * time.
   */
  private String text(String what, Expression expression, EvaluationContext context) {
    Object value = expression.getValue(context);
    if (!(value instanceof CharSequence || value instanceof Number || value instanceof UUID)
        || value.toString().isEmpty()) {
      throw new IllegalArgumentException(
          "the "
              + what
              + " of "
              + method.getName()
              + ", "
              + expression.getExpressionString()
              + ", must be a text that is not empty, a number or a UUID");
    }
    return value.toString();
  }

  private Expression parse(String source) {
    SpelExpression expression = PARSER.parseRaw(source);
    checkVariables(expression.getAST());
    return expression;
  }

  /** SpEL takes a misspelt variable for null, which would make every payload equal. */
  private void checkVariables(SpelNode node) {
    if (node instanceof VariableReference) {
      String name = node.toStringAST().substring(1);
      boolean byPosition =
          name.matches("[ap]\\d{1,3}") && Integer.parseInt(name.substring(1)) < parameters.size();
      require(
          parameters.contains(name) || byPosition || name.equals("this") || name.equals("root"),
          "it has no parameter named " + name);
    }
    for (int i = 0; i < node.getChildCount(); i++) {
      checkVariables(node.getChild(i));
    }
  }

  private static Duration duration(String text) {
    return text.isBlank() ? null : DurationStyle.detectAndParse(text.strip());
  }

  private void require(boolean condition, String otherwise) {
    if (!condition) {
      throw new IllegalStateException(
          "@Idempotent on " + ClassUtils.getQualifiedMethodName(method) + ": " + otherwise);
    }
  }
}
