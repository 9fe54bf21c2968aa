"""The `generation_end` events of the continuous engine: one for each group of sequences that were admitted together."""

import time
from dataclasses import dataclass

from shardgen.engine.base import report_group
from shardgen.engine.planner import Shape
from shardgen.engine.sequence import Sequence
from shardgen.types.events import Emit


@dataclass
class Group:
    members: list[Sequence]
    unfinished: int
    started: float


class GroupLog:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._groups: dict[Sequence, Group] = {}

    def open(self, admitted: list[Sequence]) -> None:
        """A sequence that was preempted still belongs to its first group."""
        members = [sequence for sequence in admitted if sequence not in self._groups]
        self._groups |= dict.fromkeys(members, Group(members, len(members), time.perf_counter()))

    def remove(self, sequence: Sequence) -> None:
        """For a sequence that a fault has parted from its group before its first token."""
        if not sequence.output.tokens and sequence in self._groups:
            self._groups[sequence].members.remove(sequence)
            self.finish(sequence)

    def finish(self, sequence: Sequence) -> None:
        if not (group := self._groups.pop(sequence, None)):
            return
        group.unfinished -= 1
        if not group.unfinished and (members := group.members):
            shape = Shape(len(members), max(len(member.prompt) for member in members))
            limit, generated = (
                max(member.output_limit for member in members),
                [len(member.output.tokens) for member in members],
            )
            report_group(self._emit, shape, limit, generated, time.perf_counter() - group.started)
