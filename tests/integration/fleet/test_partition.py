"""A worker behind a link that goes down. It needs root, and PARTITION=1."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from octavo import Client, Completion
from tests.support.programs import OCTAVO, Program, start_worker
from tests.support.serving import wait_for

pytestmark = pytest.mark.skipif(not os.environ.get("PARTITION"), reason="needs PARTITION=1")

NEAR, FAR = "198.18.7.1", "198.18.7.2"  # kept for tests of networks


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def test_the_scheduler_that_was_cut_off_is_fenced_out(plain_model, tmp_path):
    """Each side has a namespace of its own. This process reaches them by Unix sockets."""
    with ExitStack() as stack:
        for side in ("near", "far"):
            ip(f"netns add octavo-{side}")
            stack.callback(ip, f"netns delete octavo-{side}")
        ip("link add cable netns octavo-near type veth peer name cable netns octavo-far")
        for side, address in (("near", NEAR), ("far", FAR)):
            ip(f"-n octavo-{side} address add {address}/30 dev cable")
            for link in ("cable", "lo"):
                ip(f"-n octavo-{side} link set {link} up")

        def start(side, *words):
            command = ("ip", "netns", "exec", f"octavo-{side}", *OCTAVO, *words)
            return stack.enter_context(Program(*command))

        def scheduler(side, *workers):
            flags = [word for worker in workers for word in ("--worker-address", worker)]
            flags += ["--host", f"unix:{tmp_path}/{side}", "--step-timeout-seconds", 2]
            return start(side, "scheduler", *flags, "--state-dir", tmp_path / f"{side}-state")

        flags = ("--device", "cpu", "--kv-blocks", 4096, "--host", FAR, "--allow-unauthenticated")
        remote = start("far", "worker", plain_model, *flags).wait_until_ready()
        spare = f"unix:{tmp_path}/spare"
        old = scheduler("near", remote, spare)
        client = stack.enter_context(Client(old.wait_until_ready()))
        options = {"ignore_eos": True, "temperature": 1, "seed": 7}
        stream = client.stream([5], request_id="a", **options)
        pieces = [next(stream)]
        stack.enter_context(start_worker(plain_model, "--host", spare, "--kv-blocks", 4096))
        new = scheduler("far", remote)
        new.wait_for_line("the worker is leased to")

        ip("-n octavo-near link set cable down")
        old.wait_for_line(f"lost worker {remote}")
        heir = stack.enter_context(Client(new.wait_until_ready()))
        ip("-n octavo-near link set cable up")
        old.wait_for_line("the worker is leased to")
        wait_for(lambda: client.status().workers[1].num_steps > 3, "the request to go on")
        assert [worker.is_live for worker in client.status().workers] == [False, True]

        assert client.cancel("a")
        token_ids = Completion.join([*pieces, *stream]).token_ids
        assert token_ids == heir.generate([5], max_tokens=len(token_ids), **options).token_ids
