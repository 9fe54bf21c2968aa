"""What a model will need on a GPU that is not here, from its shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardgen.engine.build import (
    CACHE_SHARE,
    MEASURED_CACHE_SHARE,
    EngineConfig,
    estimate_budget,
    fallback_message,
    padded_limits,
)
from shardgen.engine.planner import Limits
from shardgen.engine.sizing import size_cache
from shardgen.errors import BadJobError
from shardgen.kernels.portable import Kernels
from shardgen.models.backend import Backend
from shardgen.models.decoder import CacheSpec, UnsupportedModelError
from shardgen.models.families import build_decoder
from shardgen.models.loading import LoadedModel
from shardgen.models.mtp import MtpHead, empty_head
from shardgen.models.paged import PagedDecoder
from shardgen.models.vision.base import Vision
from shardgen.models.vision.general import USUAL_PATCH_SIZE
from shardgen.types.prepared import PreparedRequest

CUDA_CONTEXT_BYTES = 1 << 30


@dataclass(frozen=True)
class Forecast:
    engine: str
    limits: Limits
    spec: CacheSpec
    weights_bytes: int
    working_bytes: int  # CUDA's own, and a step at its largest
    cache_bytes: int  # that the engine will take; 0 if there is no room
    fallback: str | None = None  # the warning, if the continuous engine cannot run the model
    vision: Vision | None = None

    def pictures_of(self, request: PreparedRequest) -> list[int]:
        """The patches of each. A tower that we do not run is taken to have the usual size of patch."""
        if self.vision and request.media:
            return [item.patches for item in self.vision.split(request)]
        values = max((tensor.numel() for tensor in request.media.values()), default=0)
        return [values // (3 * USUAL_PATCH_SIZE**2)] if values else []

    def cache_bytes_for(self, tokens: int) -> int:
        """Of one row that has grown to this length."""
        pages = (-(-min(tokens, window or tokens) // self.spec.page_size) for window in self.spec.windows)
        return self.spec.slot_bytes + sum(n * size for n, size in zip(pages, self.spec.page_bytes, strict=True))


def estimate_peak(model: LoadedModel, budget: int, rows: int) -> int:
    return budget * model.prefill_bytes_per_token + 4 * rows * model.vocabulary_size


def forecast(meta_model: LoadedModel, config: EngineConfig, gpu_bytes: int, lengths: Sequence[int] = ()) -> Forecast:
    """Sized as in a run, for sequences of these `lengths`, but with an estimate where a run measures its peak."""
    head = empty_head(meta_model.model) if config.drafter == "mtp" else None
    config = replace(config, drafter=head or config.drafter)
    weights = sum(
        parameter.nbytes for module in (meta_model.model, head) if module for parameter in module.parameters()
    )
    free = max(0, gpu_bytes - CUDA_CONTEXT_BYTES - weights)
    budget = estimate_budget(meta_model, config, free or gpu_bytes)
    max_rows = min(config.max_rows("cuda"), budget)
    peak = estimate_peak(meta_model, budget, max_rows)
    working = CUDA_CONTEXT_BYTES + peak
    decoder, fallback = _decoder(meta_model, config)
    if decoder:
        spec = decoder.spec
        room, context = max(0, int((free - peak) * MEASURED_CACHE_SHARE)), meta_model.context_length or 2**24
        size = size_cache(spec, room, max_rows, context, np.array(lengths or [1]), max(lengths, default=0))
        taken = size.rows * spec.slot_bytes + int(np.dot(size.pages, spec.page_bytes))
        limits = replace(config.limits, batch_size=size.rows, max_padded_tokens=budget)
        return Forecast(
            "continuous", limits, spec, weights, working, taken if all(size.pages) else 0, None, decoder.vision
        )
    spec = CacheSpec(1, (None,), (2 * meta_model.cache_bytes_per_token,))
    limits = replace(padded_limits(meta_model, config, "cuda", free, 1), max_padded_tokens=budget)
    return Forecast("padded", limits, spec, weights, working, int(free * CACHE_SHARE["cuda"]), fallback)


def _decoder(meta_model: LoadedModel, config: EngineConfig) -> tuple[PagedDecoder | None, str | None]:
    if config.engine == "padded":
        return None, None
    try:
        head = config.drafter if isinstance(config.drafter, MtpHead) else None
        decoder = build_decoder(meta_model.model, Backend(Kernels(), pack=False), head)
        if decoder.spec.slot_bytes:  # only recurrent state needs room for drafts
            decoder.expect_drafts(config.most_draft_tokens)
        return decoder, None
    except UnsupportedModelError as error:
        if config.engine == "continuous":
            raise BadJobError(f"the continuous engine cannot run this model: {error}; use padded") from None
        return None, fallback_message(config, str(error))
