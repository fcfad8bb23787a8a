# Requires API keys from clients, and a secret between the services.
#   ACCESS_DIR=/etc/octavo docker compose -f docker-compose.yml -f deploy/compose.keys.yml up
# The folder holds keys.toml and secret, which user 1000 must be able to read. It is mounted
# whole, because a mounted file does not follow an editor that replaces it.
x-guarded: &guarded
  environment:
    OCTAVO_ALLOW_UNAUTHENTICATED: "false"
    OCTAVO_API_KEYS: /access/keys.toml
    OCTAVO_SERVICE_SECRET_FILE: /access/secret
  volumes:
    - ${ACCESS_DIR:?set ACCESS_DIR to a folder with keys.toml and secret}:/access:ro

services:
  gateway: *guarded
  scheduler: *guarded
  worker: *guarded
