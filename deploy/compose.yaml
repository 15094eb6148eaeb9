# Untested. See README.md.
name: protolink-bus

services:
  nats:
    image: nats:2.11-alpine
    command: ["nats-server", "-c", "/etc/nats/mesh.conf"]
    volumes: ["./nats.conf:/etc/nats/mesh.conf:ro", "store:/data"]
    ports: ["127.0.0.1:4222:4222", "127.0.0.1:8222:8222"]
    healthcheck:
      test: ["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8222/healthz"]
      interval: 2s
    restart: unless-stopped

  agents:
    build: { context: .., dockerfile: deploy/Dockerfile }
    environment: { NATS_URL: "nats://nats:4222" }
    depends_on:
      nats: { condition: service_healthy }
    deploy: { replicas: 2 }
    init: true
    stop_grace_period: 30s # above drain_timeout, so that an effect under way can finish
    restart: unless-stopped

volumes:
  store:
