"""What each launch of a model costs on an H200 by the roofline: its bytes or its operations, whichever is slower.

`python roofline.py MODEL_FOLDER FILE` counts the launches at a few sizes on fake CUDA tensors, and saves each one's
bytes and operations as a linear function of the pass's sizes.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from fake_cuda import fake_cuda, to_fake

from shardgen.kernels.step import Chunk, Decodes
from shardgen.models.decoder import CacheSize
from shardgen.models.families import build_decoder
from shardgen.models.loading import ModelName, load_meta_model
from shardgen.models.vision.base import VisionInput
from shardgen.tools.plan.cost import GPUS

H200 = GPUS["H200"]
BYTES_A_SECOND, OPERATIONS_A_SECOND = H200.terabytes_a_second * 1e12, H200.teraflops * 1e12
MEMORY_BYTES = int(H200.gib * 2**30)


def roofline_seconds(nbytes: Any, operations: Any) -> Any:
    return np.maximum(nbytes / BYTES_A_SECOND, operations / OPERATIONS_A_SECOND)


class Pass(NamedTuple):
    names: list[str]
    is_triton: list[bool]
    nbytes: np.ndarray  # [launches, 1 + sizes]
    operations: np.ndarray

    def seconds(self, *sizes: int) -> np.ndarray:
        """One for each launch."""
        return roofline_seconds(self.nbytes @ (1, *sizes), self.operations @ (1, *sizes))


def fit(cuda: Any, work: Callable[..., Any], samples: Sequence[tuple[int, ...]]) -> tuple[Any, ...]:
    counts = []
    for sizes in samples:
        with cuda.counting() as launches:
            work(*sizes)
        counts.append(launches)
    names = [launch.name for launch in counts[0]]
    if any([launch.name for launch in launches] != names for launches in counts):
        sys.exit("The launches vary with a step's size, as they do without fla. `make simulate` fetches it.")
    sizes = np.array([(1, *sizes) for sizes in samples], float)
    nbytes, operations = (
        np.linalg.solve(sizes, [[float(getattr(launch, field)) for launch in launches] for launches in counts]).T
        for field in ("nbytes", "operations")
    )
    return names, [launch.is_triton for launch in counts[0]], nbytes, operations


def count_passes(folder: str) -> dict[str, Any]:
    model = load_meta_model(ModelName(folder), torch.bfloat16).model
    with fake_cuda() as cuda:
        decoder = build_decoder(to_fake(model))
        decoder.allocate(CacheSize(512, (1000,) * len(decoder.spec.windows)))

        def step(rows: int, chunks: int = 0, tokens: int = 0) -> None:
            prompts = [Chunk([0] * (tokens // chunks), 0, slot) for slot in range(chunks)]
            decoder.text_model.hidden(decoder.packer.pack(prompts, Decodes.of(range(rows), [40] * rows)))

        def head(rows: int) -> None:
            decoder.text_model.logits(model.lm_head.weight[:rows])

        def greedy(rows: int) -> None:
            decoder.kernels.greedy(model.lm_head.weight.new_empty(rows, len(model.lm_head.weight)))

        def vision(patches: int) -> None:
            config, height = model.config.vision_config, patches // 24
            layout, frames = torch.tensor([height, 24]), getattr(config, "temporal_patch_size", None)
            if not frames:  # Gemma lists each patch's place
                layout = torch.cartesian_prod(torch.arange(height), torch.arange(24))
            pixels = torch.empty(patches, 3 * (frames or 1) * config.patch_size**2, dtype=torch.bfloat16)
            decoder.vision.encode([VisionInput(0, patches, pixels, layout)])

        return {
            "decode": fit(cuda, step, [(272,), (512,)]),
            "mixed": fit(cuda, step, [(272, 2, 128), (512, 2, 128), (272, 4, 256), (272, 2, 256)]),
            "head": fit(cuda, head, [(2,), (512,)]),
            "greedy": fit(cuda, greedy, [(2,), (512,)]),
            "vision": fit(cuda, vision, [(576,), (2304,)]),
        }


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(count_passes(sys.argv[1])))
