// The name matches go_package in the proto, so the stubs in gen/ import as semel/gen/semel/v1.
module semel

go 1.19
