"""Having a processor leave its pixels as bytes, which are a quarter of the size. The model's device normalises them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardgen.types.prepared import Normalisation

AS_BYTES = {"do_rescale": False, "do_normalize": False}
TENSORS = {"image": "pixel_values", "video": "pixel_values_videos"}


def normalisation_of(part: Any, options: Mapping[str, Any]) -> Normalisation | None:
    """What an image or video processor would do to the bytes. None unless we know its layout and padding."""

    def own(name: str) -> Any:
        return options.get(name, getattr(part, name, None))

    name = type(part).__name__
    if name in ("Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"):
        run = own("temporal_patch_size") * own("patch_size") ** 2
    elif name in ("Gemma4ImageProcessor", "Gemma4VideoProcessor"):
        run = 1
    elif name in ("SmolVLMImageProcessor", "Idefics3ImageProcessor") and own("do_resize"):
        run = own("max_image_size")["longest_edge"] ** 2
    else:
        return None
    factor = own("rescale_factor") if own("do_rescale") else 1
    if not own("do_normalize"):
        return Normalisation(run, factor, (0, 0, 0), (1, 1, 1))
    # The processors fold the factor into these. Doing the same gives the same bits.
    mean, std = (
        torch.tensor(np.broadcast_to(own(one), 3).tolist()) * (1 / factor) for one in ("image_mean", "image_std")
    )
    return Normalisation(run, 1, tuple(mean.tolist()), tuple(std.tolist()))
