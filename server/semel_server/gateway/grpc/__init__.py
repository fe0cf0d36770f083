"""The gateway of a gRPC service.

`server` takes each call. A unary one goes to its route's guard in `routes`, which is the
interceptor's and makes every decision about its key. `proxy` stands where a Python handler would.
All other calls pass through `streams`. `schema` knows which is which, and parses requests.
"""
