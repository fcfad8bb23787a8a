"""An Executor with a server of its own."""

from octavo import Executor


def start_executor(model, folder, *arguments, **settings):
    model.save_pretrained(folder)
    return Executor(folder, *arguments, device="cpu", **settings)
