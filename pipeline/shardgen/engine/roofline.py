"""The least time that requests take on a GPU, from their bytes or their operations, whichever is slower.

`plan` needs it for any model in a moment, so it comes from the shapes alone. `benchmarks/roofline.py` counts each
launch of the supported models, activations included, and so gives a longer time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardgen.engine.forecast import Forecast
from shardgen.kernels.batch import TILE
from shardgen.kernels.fp8 import E4M3
from shardgen.models.loading import LoadedModel
from shardgen.types.prepared import PreparedRequest

# What the host takes for each row of a decode step, as measured on the simulated H200.
HOST_SECONDS_A_TOKEN = 5e-6


class Speed(NamedTuple):
    bytes_a_second: float
    operations_a_second: float


class Load(NamedTuple):
    """What a request asks of the model."""

    length: int
    shared: int  # of its tokens, those that another request has computed
    limit: int  # 0 if it scores choices
    samples: int = 1
    scored: int = 0  # its choices' tokens


@dataclass
class Workload:
    """The requests of a sample of rows, in the order in which they were read."""

    meta_model: LoadedModel
    shares_prefixes: bool = True
    loads: Counter[Load] = field(default_factory=Counter)
    patches: int = 0
    patch_pairs: int = 0  # that attend to each other
    _previous: PreparedRequest | None = None

    def add(self, request: PreparedRequest, pictures: Sequence[int], is_same_row: bool = False) -> None:
        """`pictures` has the patches of each. `is_same_row` says that the request before it was of its row."""
        previous, self._previous, shared, params = self._previous, request, 0, request.params
        if previous and self.shares_prefixes:
            config, length = self.meta_model.model.config, min(previous.length, request.length - 1)
            ours, theirs = (np.asarray(one.token_array)[:length] for one in (request, previous))
            kinds = () if is_same_row else ("image", "video", "audio")
            visual = [getattr(config, f"{kind}_token_id", None) for kind in kinds]
            shared = int(np.r_[(ours != theirs) | np.isin(ours, [token or -1 for token in visual]), True].argmax())
        if not (is_same_row and self.shares_prefixes):
            self.patches += sum(pictures)
            self.patch_pairs += sum(count * min(count, self._tile_patches() or count) for count in pictures)
        scored = sum(len(branch.tokens) for branch in params.choices.branches) if params.choices else 0
        self.loads[Load(request.length, shared, 0 if scored else request.max_new_tokens, params.n, scored)] += 1

    def seconds(self, expected: Forecast, max_rows: int, speed: Speed, output_share: float) -> float:
        """For all of its requests, in a full batch, if their answers take this share of their token limits."""
        (length, shared, limit, samples, scored), counts = np.array([*self.loads], float).T, [*self.loads.values()]
        model, spec, outputs = self.meta_model.model, expected.spec, np.maximum(limit * output_share - 1, 0)
        text, head = self.meta_model.text_config, model.get_input_embeddings().weight
        body = {name: one for name, one in model.get_decoder().named_parameters() if "embed_tokens" not in name}
        chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        # A weight in FP8 counts as half, since it is multiplied at twice the speed.
        counted = {name: one.numel() / (1 + (one.dtype == E4M3)) for name, one in body.items()}
        active = sum(count * (chosen / len(body[name]) if "experts." in name else 1) for name, count in counted.items())

        def attended(tokens: Any) -> Any:
            """The bytes of keys and values that a token reads, after so many."""
            pools = zip(spec.windows, spec.page_bytes, strict=True)
            return sum(np.minimum(tokens, window or np.inf) * size / spec.page_size for window, size in pools)

        new, group = length - shared + scored, self.meta_model.heads_per_kv_head
        operations = np.dot(counts, new * (2 * active + 2 * group * attended(shared + new / 2) / head.itemsize))
        operations += 2 * head.numel() * np.dot(counts, 1 + scored) + self._vision_operations()
        prefill = operations / speed.operations_a_second
        if not (tokens := np.dot(counts, samples * outputs)):
            return float(prefill)
        own = (length - shared) / samples + outputs
        row_bytes = spec.slot_bytes + np.average(attended(own), weights=counts)
        rows = np.clip(expected.cache_bytes / row_bytes, 1, max_rows)
        weights = sum(one.nbytes for one in body.values()) + head.nbytes
        products = max(weights / rows / speed.bytes_a_second, 2 * (active + head.numel()) / speed.operations_a_second)
        # Rows read a shared prefix together, and each reads its recurrent state.
        read = attended(
            own - outputs / 2 + shared / TILE + (length - shared) * (1 - 1 / samples) / np.minimum(samples, TILE)
        )
        caches = np.dot(counts, samples * outputs * (read + spec.slot_traffic)) / speed.bytes_a_second
        return float(max(prefill + tokens * products + caches, tokens * HOST_SECONDS_A_TOKEN))

    def _tile_patches(self) -> int | None:
        """Where the tower takes squares of one size."""
        config = getattr(self.meta_model.model.config, "vision_config", None)
        sizes = [getattr(config, name, None) for name in ("image_size", "patch_size")]
        return int(np.max(sizes[0]) // np.max(sizes[1])) ** 2 if all(sizes) else None  # type: ignore[arg-type]

    def _vision_operations(self) -> float:
        model = self.meta_model.model
        if not self.patches or (tower := model.get_encoder("image")) is model:
            return 0
        config = model.config.vision_config
        layers = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 0)
        layers = len(getattr(config, "fullatt_block_indexes", range(layers)))
        weights = sum(one.numel() for one in tower.parameters())
        return float(2 * weights * self.patches + 4 * layers * getattr(config, "hidden_size", 0) * self.patch_pairs)
