package dev.semel.spring;

import java.time.Duration;
import org.springframework.boot.context.properties.ConfigurationProperties;
import org.springframework.boot.context.properties.bind.DefaultValue;

/**
 * The `semel.*` properties. What is not set comes from the SEMEL_* variables that every client
 * reads.
 */
@ConfigurationProperties("semel")
public record SemelProperties(
    String address,
    String namespace,
    String token,
    Boolean tls,
    String tlsCa,
    String tlsCert,
    String tlsKey,
    Duration timeout,
    Duration recordTimeout,
    @DefaultValue Receipts receipts) {

  /**
   * Where receipts are kept.
   *
   * @param dataSource the name of a DataSource bean, if not the primary one
   * @param createTable makes the table at start if it is missing
   */
  public record Receipts(String dataSource, @DefaultValue("true") boolean createTable) {}

  /** Leaves out the token. */
  @Override
  public String toString() {
    return "Semel at " + address;
  }
}
