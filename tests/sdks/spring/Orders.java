package shop;

import dev.semel.OnUnknown;
import dev.semel.spring.CurrentAttempt;
import dev.semel.spring.Idempotent;
import jakarta.persistence.Entity;
import jakarta.persistence.EntityManager;
import jakarta.persistence.GeneratedValue;
import jakarta.persistence.GenerationType;
import jakarta.persistence.Id;
import jakarta.validation.constraints.Positive;
import java.io.IOException;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.dao.DataAccessException;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.stereotype.Service;
import org.springframework.transaction.annotation.Transactional;
import org.springframework.transaction.interceptor.TransactionAspectSupport;
import org.springframework.validation.annotation.Validated;

/** Writes a row, and then meets whichever trouble the test asks for. */
@Service
@Validated
public class Orders {
  public static class Declined extends RuntimeException {
    public Declined(String message) {
      super(message);
    }
  }

  @Entity(name = "payments")
  public static class Payment {
    @Id
    @GeneratedValue(strategy = GenerationType.IDENTITY)
    Long id;

    long amount;
  }

  private final JdbcTemplate jdbc;
  private final EntityManager entities;

  public Orders(JdbcTemplate jdbc, ObjectProvider<EntityManager> entities) {
    this.jdbc = jdbc;
    this.entities = entities.getIfAvailable();
  }

  @Transactional
  @Idempotent(operation = "order", scope = "", key = "#key", payload = "#cents", receipt = true, finalOn = Declined.class)
  public long withReceipt(String key, @Positive long cents, String trouble) throws IOException {
    return place(cents, trouble);
  }

  @Transactional
  @Idempotent(operation = "order", scope = "", key = "#key", payload = "#cents", onUnknown = OnUnknown.HOLD, finalOn = Declined.class, labels = "cents=#cents")
  public long withoutReceipt(String key, @Positive long cents, String trouble) throws IOException {
    return place(cents, trouble);
  }

  private long place(long cents, String trouble) throws IOException {
    if (entities == null) {
      jdbc.update("INSERT INTO payments (amount) VALUES (?)", cents);
    } else {
      Payment payment = new Payment();
      payment.amount = cents;
      entities.persist(payment);
    }
    switch (trouble) {
      case "rollback only" -> TransactionAspectSupport.currentTransactionStatus().setRollbackOnly();
      case "unchecked error" -> throw new IllegalStateException();
      case "checked error" -> throw new IOException();
      case "declined" -> throw new Declined("no funds");
      case "swallowed SQL error" -> swallowAnError();
      case "swallowed deadlock" -> swallowADeadlock();
      case "failed commit" -> jdbc.update("INSERT INTO checked_at_commit VALUES (1), (1)");
      default -> {}
    }
    return CurrentAttempt.get().number();
  }

  private void swallowADeadlock() {
    try {
      jdbc.execute("SELECT * FROM stock FOR UPDATE");
    } catch (DataAccessException swallowed) {
      // MySQL has rolled back, and the commit will succeed.
    }
  }

  public void swallowAnError() {
    try {
      jdbc.execute("SELECT * FROM missing");
    } catch (DataAccessException swallowed) {
      // PostgreSQL now rolls back at the commit, and reports no error.
    }
  }
}
