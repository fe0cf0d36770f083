// Runs a command once per key, and gives every retry the first run's output and exit status.
//
//	go run . order-1 '{"amount": 100}' date
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	pb "semel/gen/semel/v1"
)

const tryAgain = 75 // EX_TEMPFAIL: the command says that it did nothing

func main() {
	log.SetFlags(0)
	if len(os.Args) < 4 {
		log.Print("usage: go run . KEY JSON COMMAND [ARGUMENT...]")
		os.Exit(2)
	}
	connection, err := connect()
	if err != nil {
		log.Fatal(err)
	}
	client := Client{Stub: pb.NewIdempotencyServiceClient(connection), Token: os.Getenv("SEMEL_TOKEN")}
	operation := Operation{
		Namespace: os.Getenv("SEMEL_NAMESPACE"),
		Key:       os.Args[1],
		JSON:      os.Args[2],
		OnUnknown: pb.OnUnknown_ON_UNKNOWN_HOLD,
	}

	result, replayed, err := client.Once(context.Background(), operation, runCommand)
	os.Stdout.Write(result.GetBody())
	switch {
	case err != nil:
		log.Fatal(err)
	case replayed:
		log.Print("replayed")
	default:
		log.Print("ran")
	}
	if result.Omitted {
		log.Print("the output was not stored")
	}
	os.Exit(int(result.Code))
}

func runCommand(ctx context.Context, _ *pb.ClaimResponse) (*pb.Result, error) {
	var output bytes.Buffer
	command := exec.CommandContext(ctx, os.Args[3], os.Args[4:]...)
	command.Stdout, command.Stderr = &output, os.Stderr
	if err := command.Start(); err != nil {
		return nil, fmt.Errorf("%w: %v", ErrNothingHappened, err)
	}
	err := command.Wait()
	switch code := command.ProcessState.ExitCode(); code {
	case tryAgain:
		return nil, fmt.Errorf("%w: %s asks to be run again", ErrNothingHappened, os.Args[3])
	case -1:
		return nil, fmt.Errorf("%s was killed: %w", os.Args[3], err)
	default:
		return &pb.Result{Code: int32(code), Body: output.Bytes(), Failed: code != 0}, nil
	}
}

// connect uses the calls that every grpc-go since 1.33 has.
func connect() (*grpc.ClientConn, error) {
	address := os.Getenv("SEMEL_ADDRESS")
	if address == "" {
		address = "127.0.0.1:50051"
	}
	security := grpc.WithInsecure()
	if ca := os.Getenv("SEMEL_TLS_CA"); ca != "" {
		tls, err := credentials.NewClientTLSFromFile(ca, "")
		if err != nil {
			return nil, err
		}
		security = grpc.WithTransportCredentials(tls)
	}
	return grpc.Dial("dns:///"+address, security,
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithBackoffMaxDelay(time.Second))
}
