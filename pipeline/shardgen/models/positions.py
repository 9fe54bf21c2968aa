"""Where a request's media lies for attention. Without a rule, its tokens count 0, 1, 2, ... like any others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardgen.types.prepared import EmbeddedMedia, PreparedRequest

PositionRule = Callable[[Any, PreparedRequest, EmbeddedMedia], EmbeddedMedia]


def three_axes(model: Any, request: PreparedRequest, media: EmbeddedMedia) -> EmbeddedMedia:
    """Qwen's rotary positions in time, height and width."""
    # Asked for each request: the model's own `rope_deltas` is shared state, left by whichever batch ran last.
    tokens = torch.from_numpy(np.array([request.token_array], np.int64))
    kinds = (tokens == model.config.image_token_id) + 2 * (tokens == model.config.video_token_id)
    grids = {name: grid for name, grid in request.media.items() if "grid" in name}
    positions = model.model.get_rope_index(tokens, mm_token_type_ids=kinds, **grids)[0][:, 0].numpy()
    return media._replace(positions=positions, position_shift=int(positions.max()) + 1 - request.length)


def two_way_pictures(model: Any, request: PreparedRequest, media: EmbeddedMedia) -> EmbeddedMedia:
    """In the larger Gemmas, a picture's tokens see each other both ways."""
    return media._replace(two_way=model.config.text_config.use_bidirectional_attention == "vision")
