from octavo_api.runtime.process import importing, run_service

with importing():
    from gpu_worker.service.server import serve

run_service("gpu_worker", "worker", serve)
