# A gateway, a scheduler, a worker and Redis, on the CPU:
#   MODEL=HuggingFaceTB/SmolLM2-135M-Instruct docker compose up
# With more workers:
#   docker compose up --scale worker=3
# On a GPU:
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
# With API keys:
#   docker compose -f docker-compose.yml -f deploy/compose.keys.yml up
name: octavo

# A container listens on all its addresses. Only this machine and this file's network reach them.
x-open: &open
  OCTAVO_ALLOW_UNAUTHENTICATED: "true"

services:
  gateway:
    build: .
    command: ["gateway", "--server", "scheduler:50051"]
    environment:
      <<: *open
      # Taken from the shell, if it is set there. `true` lets the console change adapters.
      OCTAVO_KEYLESS_ADAPTER_CHANGES:
    ports:
      - "127.0.0.1:8000:8000"
    depends_on: [scheduler]
    healthcheck:
      test: ["CMD", "python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m
    init: true
    stop_grace_period: 30s
    restart: on-failure

  scheduler:
    build: .
    command: ["scheduler", "--redis", "redis://redis:6379"]
    environment: *open
    ports:
      # With no keys set, only this machine may reach it.
      - "127.0.0.1:50051:50051"
    # It finds the workers through Redis, however many there are.
    depends_on: [redis]
    volumes:
      - state:/state
    init: true
    stop_grace_period: 30s
    restart: on-failure

  worker:
    build: .
    command: ["worker", "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", "--redis", "redis://redis:6379"]
    depends_on: [redis]
    environment:
      <<: *open
      # Taken from the shell, if it is set there. Gated and private models need it.
      HF_TOKEN:
      # Likewise. `cpu` starts on a host whose GPU has no driver.
      OCTAVO_DEVICE:
      # A variable and not a flag, because the image's health check reads it too.
      OCTAVO_PORT: "50061"
    volumes:
      - model-cache:/cache
    # With --tp or --pp, NCCL passes data through /dev/shm, and needs more than Docker's 64 MB.
    shm_size: 2gb
    init: true
    stop_grace_period: 30s
    # A worker exits after a CUDA error.
    restart: on-failure

  # It holds adverts and KV events, which the services write again after a loss, so nothing is saved.
  # It has no password, and so no port outside this file's network.
  redis:
    image: redis:7-alpine
    command: ["redis-server", "--save", "", "--appendonly", "no"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 10s
    restart: on-failure

volumes:
  model-cache:
  state:
