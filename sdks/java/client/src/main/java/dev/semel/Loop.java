package dev.semel;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import java.lang.System.Logger.Level;
import java.util.concurrent.Executor;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;

/**
 * The client's own thread, which runs every send, reply and timer. State that only it touches needs
 * no lock. No caller's gRPC context reaches it, so a cancelled inbound call cancels nothing here.
 */
final class Loop implements Executor {
  static final System.Logger LOG = System.getLogger("dev.semel");

  private final ScheduledThreadPoolExecutor executor =
      new ScheduledThreadPoolExecutor(
          1,
          task -> {
            Thread thread = new Thread(task, "semel");
            thread.setDaemon(true);
            return thread;
          });

  Loop() {
    executor.setRemoveOnCancelPolicy(true);
    // The thread ends when idle, so work that outlasts a close can still be recorded.
    executor.setKeepAliveTime(10, TimeUnit.SECONDS);
    executor.allowCoreThreadTimeOut(true);
  }

  static long millis(long count) {
    return TimeUnit.MILLISECONDS.toNanos(count);
  }

  @Override
  public void execute(Runnable task) {
    after(0, task);
  }

  Future<?> after(long nanos, Runnable task) {
    return executor.schedule(
        () -> {
          try {
            task.run();
          } catch (RuntimeException | Error fault) {
            LOG.log(Level.ERROR, "Semel's client failed", fault);
          }
        },
        nanos,
        NANOSECONDS);
  }
}
