"""Every rank imports this as a logits processor, which lets a test see inside each.

Steps then take the shapes and the route of CUDA graphs. A rank's forward passes are counted in a
file of the folder in RANK_PROBE. Rank 0 makes no more than N while there is a file "hold.N".
"""

import os
import time
from pathlib import Path

from gpu_worker.runner.runner import Runner
from tests.support.processors import nudge  # noqa: F401
from tests.support.rigged_worker import start_as_on_a_gpu

_FOLDER = Path(os.environ["RANK_PROBE"])


def _counted_forward(runner, *arguments, forward=Runner._forward, **options):
    rank = runner._model.shard.rank
    path = _FOLDER / str(rank)
    while rank == 0 and path.exists() and (_FOLDER / f"hold.{path.stat().st_size}").exists():
        time.sleep(0.01)
    result = forward(runner, *arguments, **options)
    with path.open("a") as file:
        file.write(".")
    return result


start_as_on_a_gpu()
Runner._forward = _counted_forward
