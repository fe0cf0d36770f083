# Semel on Redis and Postgres, for one machine:
#
#   docker compose -f deploy/compose.yaml up --build
#
# It has no TLS and no callers, so its ports are published on loopback only.
name: semel

services:
  semel:
    build: ..
    command: [serve, --insecure]
    environment:
      SEMEL_STORE: postgresql://semel:semel@postgres:5432/semel
      SEMEL_REDIS: redis://redis:6379/0
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9464:9464
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: semel
      POSTGRES_PASSWORD: semel
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while the image sets up its database, a temporary server answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, semel]
      interval: 2s
      retries: 30
    restart: unless-stopped

  redis:
    image: redis:7
    # Redis holds only copies, so it saves nothing and may evict.
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
