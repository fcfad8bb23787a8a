import os
import sys

from octavo_api.runtime.process import importing, run_service

with importing():
    from scheduler_service.api.server import serve

# transformers imports torch if it can find it, which costs seconds and hundreds of megabytes.
sys.modules["torch"] = None  # type: ignore[assignment]
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
# Tokenising threads must not keep the planner from the interpreter for long.
sys.setswitchinterval(0.001)

run_service("scheduler_service", "scheduler", serve)
