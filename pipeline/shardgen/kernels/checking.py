"""Holding a model's kernels against plain torch in float32, one operation at a time.

Both get the same inputs, so rounding does not add up over the layers, and experts are routed alike. One limit then
suits models of every size.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardgen.errors import describe, is_out_of_memory
from shardgen.kernels.batch import Prompts, Queries
from shardgen.kernels.fp8 import Fp8, dequantize
from shardgen.kernels.layers import PAGE_SIZE, DeltaLayer, KVLayer
from shardgen.kernels.portable import FP8_OPERATIONS, Kernels
from shardgen.kernels.sampling import Filters

OPERATIONS = (
    *("norm", "add_norm", "gate", "rotate", "store", "attend_pictures", "attend_prompts", "attend_pages"),
    *("route", "mix_experts", "delta_prompts", "convolution_step", "delta_step", *FP8_OPERATIONS),
)
# For the error of one token's output, as a share of its size. Rounding to bfloat16 once gives 0.002.
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.05}
# Where an operation quantizes, the least difference can send a value to the next FP8 number, an eighth further.
FP8_TOLERANCE = 0.1
SAMPLED_LINES = 32


class OperationCheck:
    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels, self._reference, self._dtype = kernels, Kernels(), dtype
        self._seen: set[Hashable] = set()
        self.fault: str | None = None  # the first, in words
        self.operation: str | None = None  # that has it
        self.worst = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within it, each operation is checked the first time that it meets each shape of layer."""
        self._seen.clear()
        replaced = {name: vars(self._kernels)[name] for name in OPERATIONS if name in vars(self._kernels)}
        for name in OPERATIONS:
            setattr(self._kernels, name, partial(self._call, name, getattr(self._kernels, name)))
        try:
            yield
        finally:
            for name in OPERATIONS:
                delattr(self._kernels, name)
            vars(self._kernels).update(replaced)

    def check_sampling(self, vocabulary: int, device: torch.device) -> None:
        logits = 3 * torch.randn(SAMPLED_LINES, vocabulary, generator=torch.Generator().manual_seed(0))
        places = np.arange(2 * SAMPLED_LINES, dtype=np.uint64).reshape(2, -1)
        arguments = logits.to(device, self._dtype), Filters(0.8, top_k=200, top_p=0.9, min_p=0.001), places
        differing = int((self._kernels.sample(*arguments) != self._reference.sample(*arguments)).sum())
        if differing > 1 and not self.fault:  # one may be a near tie
            self.fault = f"sample drew other tokens than torch for {differing} of {SAMPLED_LINES} lines"

    def _call(self, name: str, operation: Callable[..., Any], *arguments: Any) -> Any:
        signature = (name, *map(_signature, arguments))
        if self.fault or signature in self._seen:
            return operation(*arguments)
        self._seen.add(signature)
        copies = _for_reference(arguments)
        before = {
            part: cache.clone() for one in copies if isinstance(one, DeltaLayer) for part, cache in one.caches.items()
        }
        try:
            output = operation(*arguments)
        except Exception as raised:  # Triton has many ways to say that a kernel does not build
            if not (self.fault or is_out_of_memory(raised)):
                self.operation, self.fault = name, f"{name} does not run ({describe(raised)})"
            raise
        if name == "store":
            pairs = _stored(*arguments)
        elif name == "route":
            pairs = [*zip(*(_routed(copies[0], *one) for one in (output, self._reference.route(*copies))), strict=True)]
        else:
            expected = getattr(self._reference, name)(*copies)
            pairs = [(_as_tensor(output), _as_tensor(expected)), *_changed_in_place(name, arguments, copies, before)]
        error = max(relative_error(ours, theirs) for ours, theirs in pairs)
        self.worst = max(self.worst, error)
        quantizes = name in FP8_OPERATIONS and name != "linear_fp8"
        if error > (limit := FP8_TOLERANCE if quantizes else TOLERANCE[self._dtype]) and not self.fault:
            self.operation, shape = name, list(_as_tensor(arguments[0]).shape)
            window = next((layer.window for layer in arguments if isinstance(layer, KVLayer)), None)
            self.fault = (
                f"{name} on a tensor of shape {shape}{f' with a window of {window}' if window else ''} "
                f"differs from torch's by {error:.2g}, where rounding explains {limit}"
            )
        return output


def _as_tensor(x: Tensor | Fp8) -> Tensor:
    return dequantize(x) if isinstance(x, Fp8) else x


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, KVLayer):
        return argument.reach, argument.heads
    if isinstance(argument, Fp8):
        return tuple(argument.values.shape), argument.scaling
    return tuple(argument.shape) if isinstance(argument, Tensor) else type(argument).__name__


def _for_reference(arguments: tuple[Any, ...]) -> list[Any]:
    """Float32 copies of all that an operation may change. A delta layer's copy has only the step's slots."""
    copies = [x.to(torch.float32, copy=True) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    for index, argument in enumerate(arguments):
        if isinstance(argument, Prompts | Queries):
            copies[index] = replace(argument, memo={})
            if isinstance(layer := arguments[index - 1], DeltaLayer):
                copies[index - 1] = small = replace(layer)
                vars(small).update({name: cache[argument.slots].float() for name, cache in layer.caches.items()})
                slots = torch.arange(len(small.state), device=small.state.device)
                copies[index] = replace(argument, slots=slots, memo={})
    return copies


def _changed_in_place(
    name: str, arguments: tuple[Any, ...], copies: list[Any], before: dict[str, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """`before` has a delta layer's slots as they were."""
    if name in ("add_norm", "norm_fp8"):
        yield arguments[0], copies[0]
    for index, layer in enumerate(arguments):
        if isinstance(layer, DeltaLayer):
            for part, cache in layer.caches.items():
                ours, theirs = cache[arguments[index + 1].slots].float(), copies[index].caches[part]
                # Entries that neither side wrote hold whatever was in that memory.
                is_stale = ours.view(torch.int32) == before[part].view(torch.int32)
                is_stale &= theirs.view(torch.int32) == before[part].view(torch.int32)
                yield ours.masked_fill(is_stale, 0), theirs.masked_fill(is_stale, 0)


def _stored(k: Tensor, v: Tensor, kv: KVLayer, cells: Tensor) -> list[tuple[Tensor, Tensor]]:
    """What the pages now hold, apart from the scratch page."""
    kept = cells // PAGE_SIZE < len(kv.keys) - 1
    pages, offsets = cells[kept].long() // PAGE_SIZE, cells[kept].long() % PAGE_SIZE
    return [(kv.keys[pages, :, offsets], k[kept]), (kv.values[pages, :, offsets], v[kept])]


def _routed(logits: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """What no tie changes: the chosen experts' probabilities and weights, and that the experts are distinct."""
    by_expert = torch.zeros_like(logits).scatter_add_(1, chosen.long(), weights.float())
    return logits.softmax(-1).gather(1, chosen.long()), weights, by_expert.sort().values


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """The worst token's. A small output counts at the median's size, as cancellation leaves its rounding as large."""
    if not theirs.numel():
        return 0
    ours, theirs = ours.float().flatten(1), theirs.float().flatten(1)
    sizes = theirs.norm(dim=1)
    errors = (ours - theirs).norm(dim=1) / sizes.maximum(sizes.median()).clamp(min=1e-20)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())
