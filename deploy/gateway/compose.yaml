# A service behind the gateway, with the server, Redis and Postgres of ../compose.yaml:
#
#   docker compose -f deploy/gateway/compose.yaml up --build
#
#   curl -i 127.0.0.1:8080/charges -d amount=10 \
#     -H 'Authorization: Bearer sk_test_4f9a1c7e2b6d8035' -H 'Idempotency-Key: order-42'
name: semel-gateway

include:
  - ../compose.yaml

services:
  gateway:
    build: ../..
    command: [gateway]
    environment:
      SEMEL_LISTEN: 0.0.0.0:8080
      SEMEL_ADDRESS: semel:50051
      SEMEL_UPSTREAM: http://shop:3000
      SEMEL_OPERATION: shop
      SEMEL_ON_UNKNOWN: hold
      SEMEL_CALLER_API_KEY: Authorization
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:9465:9464
    # Compose stops them in the reverse order, so both outlast the gateway's drain.
    depends_on:
      semel: {condition: service_healthy}
      shop: {condition: service_started}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Covers upstream_deadline and record_timeout. It stops at once if no answer is still due.
    stop_grace_period: 1000s
    restart: unless-stopped

  # Your service goes here. It publishes no port, so every request passes the gateway.
  shop:
    image: python:3.13-slim
    command: [python, /plain_shop.py, "0.0.0.0:3000"]
    init: true
    volumes:
      - ../../examples/plain_shop.py:/plain_shop.py:ro
    restart: unless-stopped
