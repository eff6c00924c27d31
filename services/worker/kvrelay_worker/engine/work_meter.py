"""Adds up an engine's steps, for `kvrelay balance`. No I/O."""

from kvrelay.v1.fleet_pb2 import EngineWork


class WorkMeter:
    """Totals the time, tokens and sequences of an engine's steps.

    A step lasts until the next is scheduled. vLLM follows the last with an empty one.
    """

    def __init__(self) -> None:
        # Replaced whole at each step, so that the network thread never reads half of a change.
        self.totals = EngineWork()
        self._tokens = self._sequences = 0
        self._began_s = 0.0

    def step_began(self, num_tokens: int, num_sequences: int, now_s: float) -> None:
        if self._tokens:
            self.totals = EngineWork(
                steps=self.totals.steps + 1,
                busy_s=self.totals.busy_s + now_s - self._began_s,
                tokens=self.totals.tokens + self._tokens,
                sequence_steps=self.totals.sequence_steps + self._sequences,
            )
        self._tokens = num_tokens
        self._sequences = num_sequences
        self._began_s = now_s
