package shop;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import dev.semel.OnUnknown;
import dev.semel.Request;
import dev.semel.Semel;
import dev.semel.spring.Idempotent;
import jakarta.jms.Message;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.actuate.health.HealthIndicator;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.ApplicationContext;
import org.springframework.core.NestedExceptionUtils;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.transaction.support.TransactionTemplate;

/** An application that does what each line of its input says, and answers in the conformance drivers' form. */
@SpringBootApplication
public class Shop {
  public static void main(String[] arguments) throws IOException {
    var answers = System.out;
    System.setOut(System.err);
    var json = new ObjectMapper();
    var input = new BufferedReader(new InputStreamReader(System.in));
    try (var context = SpringApplication.run(Shop.class, arguments)) {
      for (String line = input.readLine(); line != null; line = input.readLine()) {
        Object answer;
        String detail = "";
        try {
          answer = obey(context, json.readTree(line));
        } catch (Exception error) {
          answer = error.getClass().getSimpleName();
          detail = String.valueOf(NestedExceptionUtils.getMostSpecificCause(error).getMessage());
        }
        answers.println(json.writeValueAsString(Map.of("call", "a", "answer", answer, "detail", detail)));
      }
    }
  }

  private static Object obey(ApplicationContext context, JsonNode command) throws Exception {
    String key = command.path("key").asText();
    long cents = command.path("cents").asLong();
    return switch (command.path("do").asText()) {
      case "pay" -> context.getBean(Payments.class).pay(command.path("account").asText(), key, cents);
      case "order" -> order(context, command, key, cents);
      case "once" -> once(context, key, command.path("readOnly").asBoolean());
      case "publish" -> {
        context.getBean(JmsTemplate.class).convertAndSend("credits", cents, message -> {
          message.setStringProperty("eventId", key);
          return message;
        });
        yield "published";
      }
      case "health" -> context.getBean("semelHealthIndicator", HealthIndicator.class).health().getStatus().getCode();
      default -> context.getAutowireCapableBeanFactory().createBean(Class.forName("shop.Shop$" + command.path("bean").asText())).toString();
    };
  }

  private static Object once(ApplicationContext context, String key, boolean readOnly) {
    Request request = Request.builder("once").scope("").key(key).payload(1).onUnknown(OnUnknown.HOLD).build();
    var template = new TransactionTemplate(context.getBean(TransactionTemplate.class).getTransactionManager());
    template.setReadOnly(readOnly);
    return template.execute(transaction -> context.getBean(Semel.class).once(request, Integer.class, attempt -> 1));
  }

  private static Object order(ApplicationContext context, JsonNode command, String key, long cents) {
    Orders orders = context.getBean(Orders.class);
    String trouble = command.path("trouble").asText();
    Supplier<Long> place = () -> {
      try {
        return command.path("receipt").asBoolean() ? orders.withReceipt(key, cents, trouble) : orders.withoutReceipt(key, cents, trouble);
      } catch (IOException checked) {
        throw new UncheckedIOException(checked);
      }
    };
    if (!trouble.startsWith("caller")) {
      return place.get();
    }
    return context.getBean(TransactionTemplate.class).execute(transaction -> {
      Object savepoint = trouble.contains("savepoint") ? transaction.createSavepoint() : null;
      Long value = place.get();
      switch (trouble) {
        case "caller rolls back" -> transaction.setRollbackOnly();
        case "caller returns to a savepoint" -> transaction.rollbackToSavepoint(savepoint);
        case "caller swallows an SQL error" -> orders.swallowAnError();
        case "caller repeats" -> value = place.get();
        default -> {}
      }
      return value;
    });
  }

  public static class NoTransaction {
    @Idempotent(operation = "o", scope = "", key = "#key", receipt = true)
    public void run(String key) {}
  }

  public static class NoPolicy {
    @Idempotent(operation = "o", scope = "", key = "#key")
    public void run(String key) {}
  }

  public static class Misspelt {
    @Idempotent(operation = "o", scope = "", key = "#key", payload = "#cnts", onUnknown = OnUnknown.HOLD)
    public void run(String key, long cents) {}
  }

  public static class Private {
    @Idempotent(operation = "o", scope = "", key = "#key", onUnknown = OnUnknown.HOLD)
    private void run(String key) {}
  }

  public static class Unfinished {
    @Idempotent(operation = "o", scope = "", key = "#key", onUnknown = OnUnknown.HOLD)
    public CompletableFuture<String> run(String key) {
      return new CompletableFuture<>();
    }
  }

  public static class Runner {
    @Idempotent(operation = "o", scope = "", key = "#key", onUnknown = OnUnknown.HOLD)
    public void run(String key) {}

    @Override
    public String toString() {
      return "created";
    }
  }

  public static class CallsItself extends Runner {
    public void start(String key) {
      run(key);
    }
  }

  public static class RefersToItself extends Runner {
    public void start(List<String> keys) {
      keys.forEach(this::run);
    }
  }

  public static class CallsItsProxy extends Runner {
    ObjectProvider<CallsItsProxy> provider;
    CallsItsProxy self;

    public void start(String key) {
      provider.getObject().run(key);
    }

    public void start(List<String> keys) {
      keys.forEach(self::run);
    }
  }

  public static class Envelope {
    @Idempotent(operation = "o", scope = "", key = "#message.JMSMessageID", onUnknown = OnUnknown.HOLD)
    public void run(Message message) {}
  }
}
