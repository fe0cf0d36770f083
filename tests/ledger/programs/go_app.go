// A gRPC service that knows nothing of Semel. The provider gets no key, so a second run charges
// twice. Like most Go services, it gives up when its caller does.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// What generated code would register.
const descriptor = `name: "shop.proto" package: "shop" dependency: "google/protobuf/wrappers.proto"
service { name: "Payments" method { name: "Pay"
  input_type: ".google.protobuf.StringValue" output_type: ".google.protobuf.StringValue" } }`

// gRPC does not say when an answer has left the process. It has after this long.
const flushed = 250 * time.Millisecond

var journal = must(os.OpenFile(os.Getenv("LEDGER_JOURNAL"), os.O_APPEND|os.O_WRONLY, 0))

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func note(kind, payment, attempt string) {
	var now unix.Timespec
	check(unix.ClockGettime(unix.CLOCK_MONOTONIC, &now))
	seconds := float64(now.Nano()) / 1e9
	must(fmt.Fprintf(journal, "%.4f %d %s %s go %s\n", seconds, os.Getpid(), kind, payment, attempt))
}

func charge(payment string) string {
	provider := must(net.Dial("unix", os.Getenv("LEDGER_PROVIDER")))
	defer provider.Close()
	must(fmt.Fprintf(provider, "go %s -\n", payment))
	answer := make([]byte, 64)
	return string(answer[:must(provider.Read(answer))])
}

func pay(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
	var order wrapperspb.StringValue
	if err := decode(&order); err != nil {
		return nil, err
	}
	header := func(name string) string { return metadata.ValueFromIncomingContext(ctx, name)[0] }
	payment, attempt := header("x-account")+"/"+order.GetValue(), header("semel-attempt")
	if header("semel-previous-unknown") == "true" {
		note("reran", payment, attempt)
	} else {
		note("began", payment, attempt)
	}
	answer := charge(payment)
	if answer == "error" {
		note("failed", payment, attempt)
		return nil, status.Error(codes.Internal, "the provider failed")
	}
	if err := ctx.Err(); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	time.AfterFunc(flushed, func() { note("finished", payment, attempt) })
	return wrapperspb.String(answer), nil
}

func main() {
	var file descriptorpb.FileDescriptorProto
	check(prototext.Unmarshal([]byte(descriptor), &file))
	check(protoregistry.GlobalFiles.RegisterFile(must(protodesc.NewFile(&file, protoregistry.GlobalFiles))))

	server := grpc.NewServer()
	methods := []grpc.MethodDesc{{MethodName: "Pay", Handler: pay}}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "shop.Payments", Methods: methods}, nil)
	reflection.Register(server)

	stopping, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	context.AfterFunc(stopping, server.GracefulStop)
	check(server.Serve(must(net.Listen("tcp", "127.0.0.1:"+os.Args[1]))))
}
