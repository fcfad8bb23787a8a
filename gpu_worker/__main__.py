from gpu_worker.service.server import serve
from octavo_api.process import run_service

run_service("gpu_worker", "worker", serve)
