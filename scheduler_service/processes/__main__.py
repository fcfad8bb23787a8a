import sys

from octavo_api.runtime.process import importing, run_service

with importing():
    from scheduler_service.processes.host import serve

# Tokenising threads must not keep the planner from the interpreter for long.
sys.setswitchinterval(0.001)

run_service("scheduler_service", "engine", serve)
