"""Two schedulers, three workers and a Redis as real processes, a load, and faults to inflict."""

import asyncio
import itertools
import re
import signal
import threading
import time
from contextlib import ExitStack, aclosing, suppress

from octavo import AsyncClient, Client, Completion, OctavoError
from octavo.bench.vocabulary import write_tokenizer
from tests.support.adapters import save_peft
from tests.support.checkpoints import tiny_model
from tests.support.programs import OCTAVO, Program, child_services, free_port, start_worker
from tests.support.redis import RedisServer
from tests.support.serving import random_prompts, wait_for

VOCAB_SIZE = 1500
NUM_WORKERS = 3
# The requests that a fault itself sends are this tenant's, and are not part of the load.
PROBE_TENANT = "probe"
_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 99}
_OPTIONS = [
    {},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"json_schema": _SCHEMA},
    {"stop": "ee", "min_tokens": 30},
    {"num_sequences": 2},
    {"adapter": "kept"},
]


class Fleet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.programs, self.kill_times = folder, [], []
        # The load eases off meanwhile, or on two cores a process would take very long to start.
        self.is_starting = False
        model = tiny_model(vocab_size=VOCAB_SIZE, eos_token_id=VOCAB_SIZE - 1)
        model.save_pretrained(folder / "model")
        write_tokenizer(folder / "model", VOCAB_SIZE)
        for seed in range(2):
            save_peft(folder / f"adapter{seed}", model, seed, target_modules="all-linear")

    def start(self):
        self.redis = self.enter_context(RedisServer(self.folder)).start()
        self._ports = [free_port(), free_port()]
        self.addresses = [f"127.0.0.1:{port}" for port in self._ports]
        self.workers = [self._worker(index) for index in range(NUM_WORKERS)]
        self.schedulers = [self._scheduler(index) for index in range(2)]
        self.wait_until_whole()
        with Client(self.addresses[0]) as client:
            client.add_adapter("kept", self.folder / "adapter0")
        return self

    def wait_until_whole(self):
        """Each scheduler serves and holds a worker, and all workers are held."""

        def is_whole():
            for index, worker in enumerate(self.workers):
                if worker.process.poll() is not None:
                    self.workers[index] = self._worker(index)
            with suppress(OctavoError):
                counts = [len(self.held(index)) for index in range(2)]
                return all(counts) and sum(counts) == NUM_WORKERS

        self.is_starting = True
        for scheduler in self.schedulers:
            scheduler.wait_until_ready()
        wait_for(is_whole, "the fleet to be whole")
        self.is_starting = False

    def held(self, index):
        with Client(self.addresses[index]) as client:
            return [w for w in client.status().workers if w.is_live and not w.is_draining]

    def kill_worker(self, random):
        self._end(self._busy_worker(random), signal.SIGKILL)

    def freeze_worker(self, random):
        worker = self._busy_worker(random)
        loss = f"lost worker {worker.wait_until_ready()}"

        def count():
            return sum(scheduler.output.count(loss) for scheduler in self.schedulers)

        before = count()
        worker.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: count() > before, "the watchdog")
        worker.process.send_signal(signal.SIGCONT)

    def break_transfer(self, random):
        """Kills the context worker after a request's first token, before its KV can be fetched."""
        source, *others = self.workers
        index = next(i for i in range(2) if any(w.role == "context" for w in self.held(i)))
        (prompt,) = random_prompts([100], VOCAB_SIZE - 1, random.randrange(1 << 30))
        options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "tenant": PROBE_TENANT}
        with Client(self.addresses[index]) as client:
            expected = client.generate(prompt, cache_salt="undisturbed", **options)
            for worker in others:
                worker.process.send_signal(signal.SIGSTOP)
            stream = client.stream(prompt, **options)
            first = next(stream)
            time.sleep(0.5)  # The scheduler meanwhile tells a paused worker to fetch.
            self._end(source, signal.SIGKILL)
            for worker in others:
                worker.process.send_signal(signal.SIGCONT)
            assert Completion.join([first, *stream]).token_ids == expected.token_ids

    def kill_engine(self, random):
        self._lose_engine(random, signal.SIGKILL)

    def freeze_engine(self, random):
        self._lose_engine(random, signal.SIGSTOP)

    def kill_scheduler(self, random):
        index = random.randrange(2)
        self.kill_times.append(time.monotonic())
        self._end(self.schedulers[index], signal.SIGKILL)
        wait_for(lambda: len(self.held(1 - index)) == NUM_WORKERS, "the other to take its workers")
        self.schedulers[index] = self._scheduler(index)

    def empty_redis(self, random):
        self.redis.stop()
        self.redis.start()

    def restart_one_of_each(self, random):
        self._restart(random, [random.randrange(2)], [self._busy_worker(random)])

    def restart_everything(self, random):
        self._restart(random, range(2), list(self.workers))

    def _restart(self, random, scheduler_indices, workers):
        for index in scheduler_indices:
            self._busy_worker(random)
            assert self._end(self.schedulers[index], signal.SIGTERM) == 0
            self.schedulers[index] = self._scheduler(index)
            self.wait_until_whole()
        for worker in workers:
            self._busy_worker(random)
            assert self._end(worker, signal.SIGTERM) == 0
            self.wait_until_whole()

    def _lose_engine(self, random, number):
        """Signals the engine process of a busy worker, and waits for its scheduler to notice."""
        address = self._busy_worker(random).wait_until_ready()
        holders = [i for i in range(2) if address in {w.address for w in self.held(i)}]
        # The worker may just have been given up, and then any engine process will do.
        scheduler = self.schedulers[holders[0] if holders else 0]
        pids = re.findall(rf"worker {address} has engine process (\d+)", scheduler.output)
        engines = child_services(scheduler.process.pid, "scheduler_service.processes")
        engine = next((it for it in engines if [str(it.pid)] == pids[-1:]), engines[0])
        engine.send_signal(number)
        wait_for(lambda: not engine.is_running(), "the scheduler to reap its engine process")

    def _busy_worker(self, random):
        def find():
            return [w.address for index in range(2) for w in self.held(index) if w.num_running]

        address = random.choice(wait_for(find, "a worker with requests"))
        return next(worker for worker in self.workers if worker.wait_until_ready() == address)

    def _end(self, program, number):
        program.process.send_signal(number)
        return program.wait()

    def _worker(self, index):
        """The first worker only prefills, so its scheduler splits requests and moves their KV."""
        flags = ("--redis", self.redis.url, "--kv-blocks", 256, "--drain-seconds", 0.2)
        flags += ("--peft-host-cache-size", 4 << 20, "--max-device-adapters", 4)
        flags += ("--kv-host-bytes", 2 << 20, "--role", "both" if index else "context")
        return self._keep(start_worker(self.folder / "model", *flags))

    def _scheduler(self, index):
        flags = ("--redis", self.redis.url, "--state-dir", self.folder / "state")
        flags += ("--step-timeout-seconds", 3, "--drain-seconds", 0.2)
        flags += ("--adapter-store-quota", 8 << 20, "--redis-stream-bytes", 1 << 20)
        return self._keep(Program(*OCTAVO, "scheduler", "--port", self._ports[index], *flags))

    def _keep(self, program):
        self.programs.append(self.enter_context(program))
        return program


class Load:
    """Sends seeded requests over and over, and compares each answer with an undisturbed one."""

    def __init__(self, addresses, is_light):
        self._is_light = is_light
        self.num_done, self.problems = 0, []
        # Each has its time, its tenant and adapter, and its counts as usage records have them.
        self.answers = []
        self._addresses = addresses
        common = {"max_tokens": 60, "ignore_eos": True, "temperature": 1}
        prompts = random_prompts([40] * len(_OPTIONS), VOCAB_SIZE - 1)
        self._requests = [
            (prompt, common | options | {"seed": seed, "tenant": f"tenant{seed % 3}"})
            for seed, (prompt, options) in enumerate(zip(prompts, _OPTIONS, strict=True))
        ]
        with Client(addresses[0]) as client:
            self._expected = [self._note(client.generate(p, **o), o) for p, o in self._requests]
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def wait_for_more(self, count):
        target = self.num_done + count
        wait_for(lambda: self.problems or self.num_done >= target, "more answers")
        assert not self.problems

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._is_over.set()
        self._thread.join()

    async def _run(self):
        async with (
            AsyncClient(self._addresses, resume_seconds=60) as first,
            AsyncClient(self._addresses[::-1], resume_seconds=60) as second,
            first.multiplex() as multiplexer,
        ):
            senders = itertools.cycle([multiplexer, second])
            await asyncio.gather(*map(self._repeat, senders, range(len(self._requests))))

    async def _repeat(self, sender, index):
        prompt, options = self._requests[index]
        for number in itertools.takewhile(lambda _: not self._is_over.is_set(), itertools.count()):
            # Every other time no worker has the prompt, so a split request must move its KV.
            options = options | {"cache_salt": str(number // 2)}
            try:
                async with (
                    asyncio.timeout(120),
                    aclosing(sender.stream(prompt, **options)) as pieces,
                ):
                    answer = self._note(Completion.join([piece async for piece in pieces]), options)
            except (OctavoError, TimeoutError) as error:
                answer = error
            if answer != self._expected[index]:
                self.problems.append((options, answer))
                return
            self.num_done += 1
            for _ in range(40):
                await asyncio.sleep(0.05 * self._is_light())

    def _note(self, completion, options):
        """Counts an answer, and returns the parts that no fault may change."""
        usage, sequences = completion.usage, completion.sequences
        num_output = sum(len(it.token_ids) for it in sequences)
        counts = 1, usage.num_prompt_tokens, usage.num_cached_tokens, num_output
        account = options["tenant"], options.get("adapter", "")
        self.answers.append((time.monotonic(), account, counts))
        return [(it.token_ids, it.text, it.finish_reason) for it in sequences]
