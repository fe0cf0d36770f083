package dev.semel.spring;

import dev.semel.Execution;
import dev.semel.Receipt;
import dev.semel.Semel;
import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;
import javax.sql.DataSource;
import org.aopalliance.intercept.MethodInterceptor;
import org.aopalliance.intercept.MethodInvocation;
import org.springframework.aop.Advisor;
import org.springframework.aop.ProxyMethodInvocation;
import org.springframework.aop.framework.Advised;
import org.springframework.aop.framework.AopProxyUtils;
import org.springframework.aop.framework.autoproxy.AbstractBeanFactoryAwareAdvisingPostProcessor;
import org.springframework.aop.support.AopUtils;
import org.springframework.aop.support.DefaultPointcutAdvisor;
import org.springframework.aop.support.annotation.AnnotationMatchingPointcut;
import org.springframework.beans.factory.BeanFactory;
import org.springframework.beans.factory.SmartInitializingSingleton;
import org.springframework.core.MethodClassKey;
import org.springframework.core.MethodIntrospector;
import org.springframework.core.annotation.AnnotatedElementUtils;
import org.springframework.transaction.interceptor.TransactionInterceptor;
import org.springframework.util.ClassUtils;
import org.springframework.util.function.SingletonSupplier;

/**
 * Puts two interceptors around each {@link Idempotent} method. The outer one comes after security
 * and just before the transaction, so a caller who waits for a key holds no connection. The inner
 * one comes last, inside the transaction.
 */
final class IdempotentPostProcessor extends AbstractBeanFactoryAwareAdvisingPostProcessor
    implements SmartInitializingSingleton {
  private static final long serialVersionUID = 1;
  private static final String CALL = ProtectedCall.class.getName();

  private final transient Map<MethodClassKey, IdempotentMethod> methods = new ConcurrentHashMap<>();
  private final transient List<Advised> earlyProxies = new ArrayList<>();
  private final transient BeanFactory beans;
  private final transient Supplier<Semel> client;
  private final transient Supplier<DataSource> database;
  private final transient Advisor outer;
  private final transient Advisor inner;
  private boolean started;

  IdempotentPostProcessor(BeanFactory beans) {
    this.beans = beans;
    client = SingletonSupplier.of(() -> beans.getBean(Semel.class));
    database =
        SingletonSupplier.of(
            () -> {
              SemelProperties.Receipts settings = beans.getBean(SemelProperties.class).receipts();
              DataSource source =
                  settings.dataSource() == null
                      ? beans.getBean(DataSource.class)
                      : beans.getBean(settings.dataSource(), DataSource.class);
              if (settings.createTable()) {
                Receipt.createTable(source);
              }
              return source;
            });
    var annotated = new AnnotationMatchingPointcut(null, Idempotent.class, true);
    outer = new DefaultPointcutAdvisor(annotated, (MethodInterceptor) this::aroundTransaction);
    inner = new DefaultPointcutAdvisor(annotated, (MethodInterceptor) this::aroundMethod);
    advisor = inner;
    setProxyTargetClass(true);
    // Listeners and schedules are registered last, and must be given the proxy.
    setOrder(LOWEST_PRECEDENCE - 10);
  }

  @Override
  public Object postProcessAfterInitialization(Object bean, String name) {
    Object result = super.postProcessAfterInitialization(bean, name);
    if (result instanceof Advised proxy && proxy.indexOf(inner) >= 0 && proxy.indexOf(outer) < 0) {
      Class<?> type = ClassUtils.getUserClass(AopProxyUtils.ultimateTargetClass(result));
      Set<Method> annotated =
          MethodIntrospector.selectMethods(
              type,
              (Method method) -> AnnotatedElementUtils.hasAnnotation(method, Idempotent.class));
      annotated.forEach(method -> describe(method, type));
      SelfCalls.refuse(type, annotated);
      Advisor[] chain = proxy.getAdvisors();
      int position = 0;
      while (chain[position] != inner
          && !(chain[position].getAdvice() instanceof TransactionInterceptor)) {
        position++;
      }
      proxy.addAdvisor(position, outer);
      synchronized (earlyProxies) {
        if (!started) {
          earlyProxies.add(proxy);
        }
      }
    }
    return result;
  }

  @Override
  public void afterSingletonsInstantiated() {
    synchronized (earlyProxies) {
      started = true;
      // Method validation joins the chain after this class does. A call that it refuses has not
      // run.
      for (Advised proxy : earlyProxies) {
        proxy.removeAdvisor(inner);
        proxy.addAdvisor(inner);
      }
      earlyProxies.clear();
    }
    if (methods.values().stream().anyMatch(method -> method.hasReceipt)) {
      database.get();
    }
  }

  private IdempotentMethod describe(Method method, Class<?> type) {
    return methods.computeIfAbsent(
        new MethodClassKey(method, type),
        key -> new IdempotentMethod(AopUtils.getMostSpecificMethod(method, type), type));
  }

  private Object aroundTransaction(MethodInvocation invocation) throws Throwable {
    Object target = Objects.requireNonNull(invocation.getThis());
    IdempotentMethod method = describe(invocation.getMethod(), ClassUtils.getUserClass(target));
    Execution<Object> execution =
        client
            .get()
            .prepare(method.request(target, invocation.getArguments(), beans), method.resultType);
    ProtectedCall call =
        method.hasReceipt
            ? new CallWithReceipt(execution, database.get())
            : new CallWithoutReceipt(execution);
    ((ProxyMethodInvocation) invocation).setUserAttribute(CALL, call);
    return call.aroundTransaction(invocation);
  }

  private Object aroundMethod(MethodInvocation invocation) throws Throwable {
    Object call = ((ProxyMethodInvocation) invocation).getUserAttribute(CALL);
    return ((ProtectedCall) Objects.requireNonNull(call)).aroundMethod(invocation);
  }
}
