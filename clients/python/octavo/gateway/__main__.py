from octavo.gateway.server import serve
from octavo_api.runtime.process import run_service

run_service("octavo.gateway", "gateway", serve)
