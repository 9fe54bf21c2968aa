"""What the two engines have in common."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from shardgen.engine.output import SamplingParams, SequenceOutput
from shardgen.engine.planner import Shape
from shardgen.models.decoder import Digest
from shardgen.records import Completion, Emit, MediaPlaceholder, Prepared


class Observer(NamedTuple):
    """What an engine tells its caller in the middle of a step."""

    starting: Callable[[Sequence[int]], None] = lambda keys: None  # the model is about to work on these rows
    finished: Callable[[Completion], None] = lambda completion: None  # ahead of its group; `step` still returns it
    may_stop: Callable[[], None] = lambda: None  # raises to end a long step
    grew: Callable[[SequenceOutput], None] | None = None


class Engine(Protocol):
    """Every request that is added comes back from `step` as exactly one completion, in any order."""

    counts: Counter[str]  # `generated_tokens`, and those that events have of drafts and reuse
    observer: Observer
    params: SamplingParams  # for the requests that are added from now on; change them only while it is idle

    @property
    def has_waiting(self) -> bool:
        """Whether some requests have not been started."""

    @property
    def busy(self) -> bool:
        """Whether some requests have not come back."""

    def placeholders(self, request: Prepared, digest: Digest) -> list[MediaPlaceholder]:
        """What lets rows share its media; none if they cannot. Safe on any thread."""

    def add(self, window: Sequence[Prepared]) -> None: ...

    def step(self) -> list[Completion]: ...

    def clear(self) -> None:
        """Forgets the requests of a run that was abandoned."""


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
