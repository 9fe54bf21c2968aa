"""What the two engines have in common."""

from collections.abc import Sequence
from typing import Protocol

from shardgen.engine.planner import Shape
from shardgen.records import Completion, Emit, Failure, Prepared

NOT_FINITE = Failure("error", "the model's logits were NaN or infinite; try a wider dtype, and check the weights")


class Engine(Protocol):
    """Every request that is added comes back from `step` as exactly one completion, in any order."""

    generated_tokens: int

    @property
    def has_waiting(self) -> bool:
        """Whether some requests have not been started."""

    @property
    def busy(self) -> bool:
        """Whether some requests have not come back."""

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
