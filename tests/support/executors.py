"""An Executor with a server of its own."""

import os
from unittest.mock import patch

from octavo import Executor
from tests.support.programs import ONE_THREAD


def start_executor(model, folder, *arguments, **settings):
    model.save_pretrained(folder)
    with patch.dict(os.environ, ONE_THREAD):
        return Executor(folder, *arguments, device="cpu", **settings)
