"""The real worker, except that files in a folder hold its steps back or break them."""

import time
from pathlib import Path


def record(functions, prepare=lambda key: None, pool=None):
    """Stands in for `cuda_graphs.capture`."""
    for key in list(functions)[:1]:
        prepare(key)
    return dict(functions)


def pad_steps():
    """Steps take the shapes and the route of CUDA graphs, and each replay runs the code again."""
    from gpu_worker.device import cuda_graphs
    from gpu_worker.runner.runner import Runner

    def reset(runner, num_valid_ids, reset=Runner.reset):
        reset(runner, num_valid_ids)
        runner.capture_graphs()

    cuda_graphs.capture, cuda_graphs.new_pool, Runner.reset = record, object, reset


def start_as_on_a_gpu():
    """As `pad_steps`, and each runner also warms up and takes its first steps."""
    from gpu_worker.device import cuda_graphs
    from gpu_worker.runner.runner import Runner
    from gpu_worker.startup.first_steps import run_first_steps

    def start(runner, *arguments, init=Runner.__init__):
        init(runner, *arguments)
        runner.warm_up()
        runner.capture_graphs()
        run_first_steps(runner, runner._spec.vocab_size)

    cuda_graphs.capture, cuda_graphs.new_pool, Runner.__init__ = record, object, start


def main():
    from octavo_api.runtime.process import importing, run_service, take_launch

    with importing():
        from gpu_worker.runner.runner import Runner
        from gpu_worker.service import lease

    values = take_launch()["values"]
    # Before the servicer copies it.
    lease.TTL_SECONDS = values["ttl_seconds"] or lease.TTL_SECONDS

    from gpu_worker.service.server import serve

    folder, launch = Path(values["controls"]), Runner.launch

    def rigged_launch(runner, step):
        while any(step.step_number >= int(path.suffix[1:]) for path in folder.glob("hold.*")):
            time.sleep(0.01)
        if (folder / "fail").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return launch(runner, step)

    Runner.launch = rigged_launch
    if values.get("is_padded"):
        pad_steps()
    run_service("gpu_worker", "worker", serve)


if __name__ == "__main__":
    main()
