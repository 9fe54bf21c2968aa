"""What the two engines have in common."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from shardgen.engine.output import SequenceOutput
from shardgen.engine.planner import Shape
from shardgen.models.decoder import Digest
from shardgen.types.events import Emit
from shardgen.types.prepared import Completion, MediaPlaceholder, PreparedRequest


class Engine(Protocol):
    """Every request that is added comes back from `step` as exactly one completion, in any order."""

    counts: Counter[str]  # `generated_tokens`, and the counters in `SAVINGS`
    on_launch: Callable[[Sequence[int]], None]  # gets the keys of the rows that the model is about to work on
    drafts: bool  # whether to use its drafter, if it has one

    @property
    def has_waiting(self) -> bool:
        """Whether the engine has enough requests for now."""

    @property
    def busy(self) -> bool:
        """Whether some requests have not come back."""

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        """Returns where a request's media is, with digests, so that requests can share it. Safe on any thread."""

    def add(self, window: Sequence[PreparedRequest], goes_first: bool = False) -> None:
        """A request with several branches is there once for each, and so comes back once for each."""

    def forget(self, row: int) -> None:
        """Frees what was kept for the later requests of a `PreparedRequest.row`."""

    def step(self) -> list[Completion]:
        """Runs the model once, and returns the requests that have ended."""

    def running_outputs(self) -> list[SequenceOutput]: ...

    def close(self) -> None:
        """Drops all requests. The engine can be used again."""


def report_group(emit: Emit, shape: Shape, output_limit: int, generated: list[int], elapsed: float) -> None:
    emit(
        "generation_end",
        batch_size=len(generated),
        padded_batch_size=shape.rows,
        input_width=shape.width,
        output_limit=output_limit,
        generated_tokens=generated,
        elapsed_s=round(elapsed, 3),
    )
