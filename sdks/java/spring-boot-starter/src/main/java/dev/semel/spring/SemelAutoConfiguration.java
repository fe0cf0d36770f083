package dev.semel.spring;

import com.fasterxml.jackson.databind.Module;
import dev.semel.Semel;
import dev.semel.SemelException;
import java.nio.file.Path;
import java.time.Duration;
import org.springframework.beans.factory.BeanFactory;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.actuate.autoconfigure.health.ConditionalOnEnabledHealthIndicator;
import org.springframework.boot.actuate.health.Health;
import org.springframework.boot.actuate.health.HealthIndicator;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnMissingBean;
import org.springframework.boot.context.properties.EnableConfigurationProperties;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;

/** Makes the client, protects {@link Idempotent} methods, and reports Semel's health. */
@AutoConfiguration
@EnableConfigurationProperties(SemelProperties.class)
public class SemelAutoConfiguration {
  /**
   * Spring closes this after its listeners and web server have stopped, which waits for unrecorded
   * results.
   */
  @Bean
  @ConditionalOnMissingBean
  Semel semel(SemelProperties properties, ObjectProvider<Module> modules) {
    Semel.Builder builder =
        Semel.builder()
            .address(properties.address())
            .namespace(properties.namespace())
            .token(properties.token())
            .tls(properties.tls())
            .tlsCa(path(properties.tlsCa()))
            .tlsCertificate(path(properties.tlsCert()), path(properties.tlsKey()))
            .timeout(properties.timeout())
            .recordTimeout(properties.recordTimeout());
    modules.orderedStream().forEach(builder::jacksonModule);
    return builder.build();
  }

  @Bean
  static IdempotentPostProcessor semelIdempotentPostProcessor(BeanFactory beans) {
    return new IdempotentPostProcessor(beans);
  }

  private static Path path(String text) {
    return text == null ? null : Path.of(text.strip());
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(ConditionalOnEnabledHealthIndicator.class)
  static class HealthConfiguration {
    @Bean
    @ConditionalOnMissingBean(name = "semelHealthIndicator")
    @ConditionalOnEnabledHealthIndicator("semel")
    HealthIndicator semelHealthIndicator(Semel semel) {
      return () -> {
        Health.Builder health = Health.up().withDetail("unrecorded", semel.unrecorded());
        try {
          semel.ping(Duration.ofSeconds(3));
        } catch (SemelException fault) {
          health.down(fault);
        }
        return health.build();
      };
    }
  }
}
