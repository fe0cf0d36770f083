// The conformance and benchmark drivers. They are a module of their own, so that the client's users
// do not depend on what only these need.
module semel/internal

go 1.26.0

require (
	google.golang.org/grpc v1.85.0
	semel v0.0.0
)

require (
	golang.org/x/net v0.60.0 // indirect
	golang.org/x/sys v0.48.0 // indirect
	golang.org/x/text v0.42.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260817212433-ac3dfec99bb1 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace semel => ../
