"""A reverse proxy that gives an HTTP service in any language the middleware's behaviour.

A request passes through `insides.connection` (HTTP/1.1 and its bounds), `app` (trust and the log),
its route's `semel.asgi.IdempotencyMiddleware`, which makes every decision about its key, and
`proxy`, which stands where a Python app would. `server` starts and drains them.
"""
