// The name matches go_package in the proto, so the stubs in gen/ import as semel/gen/semel/v1.
module semel

go 1.19

require (
	google.golang.org/grpc v1.64.1
	google.golang.org/protobuf v1.33.0
)
