"""The planner's simulation, with a clock that advances and conversation-aware scheduling."""

from scheduler_service.batching.conversations import ConversationLimits
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE
from tests.scheduler_service.batching.simulation import Simulation

_SECONDS_PER_PLAN = 0.1


class ConversationSimulation(Simulation):
    def __init__(self, random, hold_seconds, max_passed_over_seconds, **options):
        limits = ConversationLimits(hold_seconds, max_passed_over_seconds)
        super().__init__(conversations=limits, **options)
        self.now = 0.0
        self._random = random
        self._returning = []  # the requests that will have a next turn

    def add(self, prompt, max_tokens, **wishes):
        request = super().add(prompt, max_tokens, **wishes)
        if self._random.random() < 0.35 and len(prompt) + 3 < self.max_model_len:
            self._returning.append(request)
        return request

    def plan(self):
        self.now += _SECONDS_PER_PLAN
        self.kv.refresh(self.now)
        self._send_next_turns()
        # The checks around a step need the scheduling order that it will be planned in.
        self._recognise_turns()
        step = super().plan()
        conversations = self.planner._conversations
        for queue in self.planner.queues.tenants.waiting():
            self.events["context held from a request"] += any(conversations.held_blocks(queue[0]))
        return step

    def _send_next_turns(self):
        random = self._random
        for last in [it for it in self._returning if it.state.has_ended]:
            self._returning.remove(last)
            wish, said = last.wish, random.choices(range(VOCAB_SIZE), k=random.randint(1, 2))
            self.add(
                last.prompt + said,
                2,
                share=wish.share,
                salt=wish.script.salt,
                adapter=wish.adapter,
                priority=wish.priority,
                num_sequences=random.choice([1, 1, 2]),
            )

    def _recognise_turns(self):
        queues = self.planner.queues
        before = {s: (s.scheduling_order, s.arrival[0]) for s in (*queues.waiting, *queues.parked)}
        self.planner._conversations.begin_step()
        for sequence, (order, arrival) in before.items():
            assert sequence.scheduling_order[0] == order[0], "a turn changed its priority"
            assert sequence.arrival[0] == arrival, "a turn moved ahead of other tenants"
            if sequence.scheduling_order != order:
                self.events["turn moved up"] += 1
                self.events["turn with an adapter moved up"] += bool(sequence.adapter)
                for other in queues.tenants.of(sequence).waiting:
                    seconds = self.now - other.queued_time
                    assert seconds < self.limits.conversations.max_passed_over_seconds + 1e-6

    def finish(self):
        super().finish()
        self._returning.clear()
        self.now += self.limits.conversations.hold_seconds + 1
        self.plan()
        conversations = self.planner._conversations
        assert not (conversations._arrivals or conversations._holds or conversations._num_held)
