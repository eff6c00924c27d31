"""A fleet of one prefill worker and two decode workers, and a way to move its requests."""

import contextlib
import functools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness.fleet import MARKER, Fleet
from harness.models import story
from harness.processes import eventually
from kvrelay.cli.role import change_role
from kvrelay.cli.source import FleetSource
from kvrelay.cli.trial import relay_once
from kvrelay.v1 import worker_pb2 as pb
from tests.doubles import slow_steps
from tests.support.answers import assert_same, joined
from tests.support.prefills import prefill_answer

NAMES = "prefill", "decode-1", "decode-2"
MOVE_COUNTERS = {"moved", "pulls", "pulled_blocks", "cached_prompt"}


class LoanRefused(Exception):
    pass


class MovingFleet(Fleet):
    def __init__(self, folder, model, vllm_flags=(), decode_flags=(), lends=True, **variables):
        """`decode_flags` are more of vLLM's."""
        self._slow_file = folder / "slow"
        super().__init__(folder, **{slow_steps.VARIABLE: str(self._slow_file)}, **variables)
        own, vllm_flags = ["--borrow", "always"] * lends, [*slow_steps.FLAGS, *vllm_flags]
        self.add_worker("prefill", model, own, vllm_flags)
        vllm_flags += decode_flags
        if "--tensor-parallel-size" in vllm_flags:  # A meddler stands before only one rank's port.
            self.add_worker("decode-1", model, own, vllm_flags)
        else:
            self.meddler = self.add_meddled_prefill_worker(
                "decode-1", model, own, vllm_flags=vllm_flags
            )
        self.add_worker("decode-2", model, own, vllm_flags)

    def wait_until_ready(self):
        self.wait_for(*NAMES)
        return self

    def set_role(self, name, role):
        source = FleetSource(self.url, 0, None, None, None, None)
        return change_role(source, name, role)

    def slowed(self):
        return slow_steps.slowed(self._slow_file)

    def total(self, field):
        return sum(worker[field] for worker in self.workers().values())

    def failed_loans(self):
        return sum((Counter(w["failed_loans"]) for w in self.workers().values()), Counter())

    def ask_worker(self, name, prompt, lender=None, **options):
        """As a gateway that has no prefill worker would. Returns the answer."""
        workers, body = self.workers(), {"prompt": prompt, "temperature": 0, "max_tokens": 8}
        start = pb.Start(method="POST", path="/v1/completions", window_bytes=1 << 20)
        start.body = json.dumps(body | options).encode()
        start.headers[:] = b"content-type", b"application/json"
        if lender:
            peer = {field: workers[lender][field] for field in ("id", "incarnation", "endpoint")}
            start.lenders.add(peer=peer, share=1)
        events = relay_once(workers[name]["endpoint"], start, self.network)
        return json.loads(b"".join(event.body.data for event in events))

    @contextlib.contextmanager
    def loan(self, name, token_ids, **fields):
        """Holds a loan that nobody pulls, and yields its handoff."""
        worker = self.workers()[name]
        with prefill_answer(worker, self.network, token_ids=token_ids, loan={}, **fields) as event:
            if event.HasField("refusal"):
                raise LoanRefused(event.refusal.cause)
            yield event.response.handoff

    def computed_tokens(self):
        """By all engines, once the fleet is idle. Its own markers are left out."""
        self.risen_since(self.baseline())
        markers = sum(
            w["local_prefills"].get("prompt_logprobs", 0) for w in self.workers().values()
        )
        return sum(self.work("tokens").values()) - markers * len(MARKER["prompt"])

    def work(self, field):
        return {name: worker["work"][field] for name, worker in self.workers().items()}

    @contextlib.contextmanager
    def only_decoder(self, name):
        """The other decode worker prefills meanwhile."""
        (other,) = set(NAMES[1:]) - {name}
        self.set_role(other, "prefill")
        try:
            yield
        finally:
            self.set_role(other, "decode")

    def moved(self, *asks, how=None, fault=None, after_steps=5):
        """Starts the requests on decode-1, has it give them up, and returns their answers.

        `fault` is what the meddler does to the first pull from that worker.
        """
        with ThreadPoolExecutor(len(asks)) as pool:
            with self.slowed():
                with self.only_decoder("decode-1"):
                    steps = self.work("steps")["decode-1"] + after_steps
                    answers = [pool.submit(ask) for ask in asks]
                    eventually(lambda: self.workers()["decode-1"]["running_requests"] >= len(asks))
                    eventually(lambda: self.work("steps")["decode-1"] >= steps, 30)
                with self.meddler.fault(fault) if fault else contextlib.nullcontext():
                    (how or self._leave_and_return)()
            return [answer.result() for answer in answers]

    def _leave_and_return(self):
        self.requests_left = self.set_role("decode-1", "prefill")
        self.set_role("decode-1", "decode")


def assert_moves(fleet, plain, salt, loans_may_fail=frozenset(), max_tokens=150):
    """A stream and a whole answer each move with their KV, and end as the plain server's do."""

    def asks(server):
        kinds = enumerate([{"stream": True, "stream_options": {"include_usage": True}}, {}])
        ask = functools.partial(server.complete, story(200), max_tokens=max_tokens, ignore_eos=True)
        return [functools.partial(ask, **kind, cache_salt=f"{salt}{n}") for n, kind in kinds]

    before = fleet.baseline()
    (chunks, whole), expected = fleet.moved(*asks(fleet)), [ask() for ask in asks(plain)]
    assert_same([joined(chunks), whole], [joined(expected[0]), expected[1]])
    assert fleet.risen_since(before, {"moved": 2}).keys() <= MOVE_COUNTERS
    assert fleet.failed_loans().keys() <= loans_may_fail
