# Gives the worker a GPU. The host needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  worker:
    environment:
      # A GPU that torch cannot use is then an error, and not a slow server.
      OCTAVO_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
