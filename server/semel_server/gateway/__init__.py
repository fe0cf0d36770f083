"""A reverse proxy that gives a service in any language the middleware's behaviour.

An HTTP request passes through `insides.connection` (HTTP/1.1 and its bounds), `app` (trust and the
log), its route's `semel.asgi.IdempotencyMiddleware`, which makes every decision about its key, and
`proxy`, which stands where a Python app would. `grpc` does the same with the interceptor. `server`
starts and drains either.
"""
