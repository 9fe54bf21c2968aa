"""What a model will need on a GPU that is not here, from its shapes alone."""

from dataclasses import dataclass, replace

from shardgen.engine.build import CACHE_SHARE, MEASURED_CACHE_SHARE, MOST_ROWS, Wishes, estimate_budget, padded_limits
from shardgen.engine.planner import Limits
from shardgen.engine.sizing import size_cache
from shardgen.errors import BadJobError
from shardgen.kernels.portable import Kernels
from shardgen.models.blocks import Backend
from shardgen.models.decoder import CacheSpec, UnsupportedModelError
from shardgen.models.families import build_decoder
from shardgen.models.loading import LoadedModel

CUDA_CONTEXT_BYTES = 1 << 30


@dataclass(frozen=True)
class Forecast:
    engine: str
    limits: Limits
    spec: CacheSpec
    weights_bytes: int
    working_bytes: int  # CUDA's own, and a step at its largest
    cache_bytes: int  # that the engine will take; 0 if there is no room

    def cache_bytes_for(self, tokens: int) -> int:
        """Of one row that has grown to this length."""
        pages = (-(-min(tokens, window or tokens) // self.spec.page_size) for window in self.spec.windows)
        return self.spec.slot_bytes + sum(n * size for n, size in zip(pages, self.spec.page_bytes, strict=True))


def forecast(outline: LoadedModel, wishes: Wishes, gpu_bytes: int) -> Forecast:
    """Sized by the rules of a run, but with an estimate where a run measures its peak."""
    weights = sum(parameter.nbytes for parameter in outline.model.parameters())
    free = max(0, gpu_bytes - CUDA_CONTEXT_BYTES - weights)
    budget = estimate_budget(outline, wishes, free or gpu_bytes)
    most_rows = max(MOST_ROWS["cuda"], wishes.limits.fixed_batch_size or 1)
    peak = budget * outline.prefill_bytes_a_token + 4 * (wishes.batch_size or most_rows) * outline.vocabulary_size
    working = CUDA_CONTEXT_BYTES + peak
    if spec := _cache_spec(outline, wishes):
        room = max(0, int((free - peak) * MEASURED_CACHE_SHARE))
        size = size_cache(spec, room, wishes.batch_size, most_rows, outline.context_length or 2**24)
        taken = size.rows * spec.slot_bytes + sum(n * own for n, own in zip(size.pages, spec.page_bytes, strict=True))
        limits = replace(wishes.limits, batch_size=size.rows, max_padded_tokens=budget)
        return Forecast("continuous", limits, spec, weights, working, taken if all(size.pages) else 0)
    spec = CacheSpec(1, (None,), (2 * outline.cache_bytes_a_token,))
    limits = replace(padded_limits(outline, wishes, "cuda", free, 1), max_padded_tokens=budget)
    return Forecast("padded", limits, spec, weights, working, int(free * CACHE_SHARE["cuda"]))


def _cache_spec(outline: LoadedModel, wishes: Wishes) -> CacheSpec | None:
    try:
        return None if wishes.engine == "padded" else build_decoder(outline.model, Backend(Kernels(), pack=False)).spec
    except UnsupportedModelError as error:
        if wishes.engine == "continuous":
            raise BadJobError(f"the continuous engine cannot run this model: {error}; use padded") from None
        return None
