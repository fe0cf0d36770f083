import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.StringValue;
import com.google.protobuf.TextFormat;
import com.google.protobuf.WrappersProto;
import io.grpc.Context;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Server;
import io.grpc.ServerServiceDefinition;
import io.grpc.ServiceDescriptor;
import io.grpc.Status;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.grpc.protobuf.ProtoFileDescriptorSupplier;
import io.grpc.protobuf.ProtoUtils;
import io.grpc.protobuf.services.ProtoReflectionServiceV1;
import io.grpc.stub.ServerCalls;
import io.grpc.stub.StreamObserver;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.SocketChannel;
import java.util.Locale;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;

/**
 * A gRPC service that knows nothing of Semel. The provider gets no key, so a second run charges
 * twice. Like most Java services, it gives up when its caller does.
 */
public final class Shop {
  /** What generated code would hold. */
  private static final String DESCRIPTOR =
      """
      name: "shop.proto" package: "shop" dependency: "google/protobuf/wrappers.proto"
      service { name: "Payments" method { name: "Pay"
        input_type: ".google.protobuf.StringValue" output_type: ".google.protobuf.StringValue" } }
      """;

  /** gRPC does not say when an answer has left the process. It has after this long. */
  private static final Executor ONCE_FLUSHED =
      CompletableFuture.delayedExecutor(250, TimeUnit.MILLISECONDS, Runnable::run);

  private static FileOutputStream journal;

  private Shop() {}

  private static void note(String kind, String payment, String attempt) {
    double now = System.nanoTime() / 1e9;
    long pid = ProcessHandle.current().pid();
    String line =
        String.format(Locale.ROOT, "%.4f %d %s %s java %s\n", now, pid, kind, payment, attempt);
    try {
      journal.write(line.getBytes(UTF_8));
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  private static String charge(String payment) {
    var address = UnixDomainSocketAddress.of(System.getenv("LEDGER_PROVIDER"));
    try (SocketChannel provider = SocketChannel.open(address)) {
      provider.write(UTF_8.encode("java " + payment + " -\n"));
      ByteBuffer answer = ByteBuffer.allocate(64);
      provider.read(answer);
      return UTF_8.decode(answer.flip()).toString();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  private static String header(Metadata headers, String name) {
    return headers.get(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER));
  }

  private static void pay(Metadata headers, StringValue order, StreamObserver<StringValue> reply) {
    String payment = header(headers, "x-account") + "/" + order.getValue();
    String attempt = header(headers, "semel-attempt");
    boolean inDoubt = header(headers, "semel-previous-unknown").equals("true");
    note(inDoubt ? "reran" : "began", payment, attempt);
    String answer = charge(payment);
    if (answer.equals("error")) {
      note("failed", payment, attempt);
      reply.onError(Status.INTERNAL.withDescription("the provider failed").asException());
    } else if (!Context.current().isCancelled()) {
      reply.onNext(StringValue.of(answer));
      reply.onCompleted();
      ONCE_FLUSHED.execute(() -> note("finished", payment, attempt));
    }
  }

  private static ServerServiceDefinition payments() throws Exception {
    FileDescriptor file =
        FileDescriptor.buildFrom(
            TextFormat.parse(DESCRIPTOR, FileDescriptorProto.class),
            new FileDescriptor[] {WrappersProto.getDescriptor()});
    var text = ProtoUtils.marshaller(StringValue.getDefaultInstance());
    var method =
        MethodDescriptor.newBuilder(text, text)
            .setType(MethodDescriptor.MethodType.UNARY)
            .setFullMethodName("shop.Payments/Pay")
            .build();
    var service =
        ServiceDescriptor.newBuilder("shop.Payments")
            .setSchemaDescriptor((ProtoFileDescriptorSupplier) () -> file)
            .addMethod(method)
            .build();
    return ServerServiceDefinition.builder(service)
        .addMethod(
            method,
            (call, headers) ->
                ServerCalls.<StringValue, StringValue>asyncUnaryCall(
                        (order, reply) -> pay(headers, order, reply))
                    .startCall(call, headers))
        .build();
  }

  public static void main(String[] arguments) throws Exception {
    journal = new FileOutputStream(System.getenv("LEDGER_JOURNAL"), true);
    var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0]));
    Server server =
        NettyServerBuilder.forAddress(address)
            .addService(payments())
            .addService(ProtoReflectionServiceV1.newInstance())
            .build()
            .start();
    Runtime.getRuntime().addShutdownHook(new Thread(() -> drain(server)));
    server.awaitTermination();
  }

  private static void drain(Server server) {
    try {
      server.shutdown().awaitTermination();
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
    }
  }
}
