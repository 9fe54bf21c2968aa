"""Forming groups: requests of similar length that start together. Both engines use these functions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar


class Plannable(Protocol):
    @property
    def length(self) -> int: ...
    @property
    def max_new_tokens(self) -> int: ...
    @property
    def kind(self) -> str: ...


P = TypeVar("P", bound=Plannable)


@dataclass(frozen=True)
class Limits:
    """The bounds on a group and on a step, from the settings and the free memory."""

    batch_size: int
    max_padded_tokens: int
    max_padding_ratio: float
    context_length: int | None = None
    cache_tokens: int | None = None  # the room in memory for a padded group's prompts and outputs
    step_tokens: int | None = None  # a continuous step's budget, where it is to be smaller than `max_padded_tokens`
    # Steps with a prefill cannot use CUDA graphs, so sequences are admitted only once this share of the batch is free.
    admission_share: float = 1 / 16

    # Shape padding, which only the padded engine has.
    padding_multiple: int = 1
    minimum_width: int = 0
    pad_batch_power2: bool = False
    fixed_batch_size: int | None = None

    def without_padding(self) -> "Limits":
        return replace(self, padding_multiple=1, minimum_width=0, pad_batch_power2=False, fixed_batch_size=None)


class Shape(NamedTuple):
    rows: int
    width: int


def in_plan_order(requests: Iterable[P]) -> list[P]:
    """Sorts by kind of media, then longest first, so that an OOM shows early and long rows do not finish alone."""
    return sorted(requests, key=lambda request: (request.kind, -request.length))


def next_group(ordered: Iterable[P], limits: Limits, max_rows: int | None = None) -> list[P]:
    """Takes as many requests from the front as fit the limits, and always at least one."""
    most = min(bound for bound in (limits.batch_size, limits.fixed_batch_size, max_rows) if bound is not None)
    group: list[P] = []
    shortest = longest = output = 0
    for request in ordered:
        shortest = min(shortest, request.length) if group else request.length
        longest, output = max(longest, request.length), max(output, request.max_new_tokens)
        if group and not (
            len(group) < most
            and request.kind == group[0].kind
            and longest <= limits.max_padding_ratio * shortest
            and _fits(Shape(len(group) + 1, longest), output, limits)
        ):
            break
        group.append(request)
    return group


def bare_shape(group: Sequence[Plannable]) -> Shape:
    return Shape(len(group), max(request.length for request in group))


def padded_shape(group: Sequence[Plannable], limits: Limits) -> Shape:
    """The group's shape with as much of the wanted shape padding as the bounds allow."""
    bare = bare_shape(group)
    width = -(-max(bare.width, limits.minimum_width) // limits.padding_multiple) * limits.padding_multiple
    rows = limits.fixed_batch_size or (1 << (bare.rows - 1).bit_length() if limits.pad_batch_power2 else bare.rows)
    rows = min(rows, limits.batch_size)
    output = max(request.max_new_tokens for request in group)
    wanted = (Shape(rows, width), Shape(bare.rows, width), Shape(rows, bare.width))
    return next((shape for shape in wanted if _fits(shape, output, limits)), bare)


def _fits(shape: Shape, output: int, limits: Limits) -> bool:
    # A padded group's rows all advance until its last one ends, so the widest must have room for that.
    total = shape.width + output
    return (
        shape.rows * shape.width <= limits.max_padded_tokens
        and (limits.context_length is None or total <= limits.context_length)
        and (limits.cache_tokens is None or shape.rows * total <= limits.cache_tokens)
    )
