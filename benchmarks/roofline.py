"""What each launch of a model's passes costs on an H200, by the roofline: its bytes or its operations, whichever is slower.

`python roofline.py MODEL_FOLDER FILE` counts the launches at a few sizes on fake CUDA tensors, and saves each one's
bytes and operations as a linear function of the pass's sizes.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BYTES_A_SECOND = 4.3e12
OPERATIONS_A_SECOND = 680e12
MEMORY_BYTES = int(139.8 * 2**30)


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
    assert all([launch.name for launch in launches] == names for launches in counts), "the launches depend on the size"
    sizes = np.array([(1, *sizes) for sizes in samples], float)
    nbytes, operations = (
        np.linalg.solve(sizes, [[float(getattr(launch, field)) for launch in launches] for launches in counts]).T
        for field in ("nbytes", "operations")
    )
    return names, [launch.is_triton for launch in counts[0]], nbytes, operations


def count_passes(folder: str) -> dict[str, Any]:
    import torch
    import torch.nn.functional as F
    from fake_cuda import BLOCKING_COPY, DEVICE, Launch, _bytes_of, fake_cuda, to_fake

    from shardgen.models.families import build_decoder
    from shardgen.models.loading import ModelName, load_outline
    from shardgen.records import Span

    model = load_outline(ModelName(folder), torch.bfloat16).model
    with fake_cuda() as cuda:
        decoder = build_decoder(to_fake(model))
        decoder.allocate([1000] * len(pools := decoder.spec.windows), 512)
        hidden = model.config.text_config.hidden_size

        def step(rows: int, prompts: int = 0, tokens: int = 0) -> None:
            spans = [Span([1] * (tokens // prompts), 0, [[0] * 9] * len(pools), 0) for _ in range(prompts)]
            decoder.stack.hidden(decoder._packer.pack(spans + [Span([1], 40, [[0, 1]] * len(pools), 0)] * rows))

        def attend(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> Any:
            cuda.launches.append(Launch("attention", False, 4 * _bytes_of(q), 0))
            return torch.empty_like(q)

        def grouped(x: Any, experts: Any, *_: Any, **__: Any) -> Any:
            out = x.new_empty(len(x), experts.shape[2])
            cuda.launches.append(Launch("experts", False, _bytes_of((x, experts, out)), 2 * x.numel() * out.shape[1]))
            return out

        import transformers.integrations.moe as moe

        F.scaled_dot_product_attention, moe._grouped_mm = attend, grouped
        moe.get_best_experts_implementation = lambda *_: "grouped_mm"

        def vision(patches: int) -> None:
            """The layers of transformers' tower, which waits for the device at its start."""
            cuda.launches.append(Launch(BLOCKING_COPY, False, 0, 0))
            x, turn = (torch.empty(patches, size, dtype=torch.bfloat16, device=DEVICE) for size in (1152, 72))
            if hasattr(model.model, "visual"):
                for block in model.model.visual.blocks:
                    cuda.launches.append(Launch(BLOCKING_COPY, False, 0, 0))
                    x = block(x, torch.tensor([0, patches]), (turn.float(), turn.float()))
                model.model.visual.merger(x)
            else:
                for layer in model.model.vision_tower.encoder.layers:
                    layer(x[None], (turn[None], turn[None]), None, x[None, :, :2])
                cuda.launches.append(Launch(BLOCKING_COPY, False, 0, 0))

        def head(rows: int) -> None:
            decoder.stack.logits(torch.empty(rows, hidden, dtype=torch.bfloat16, device=DEVICE)).argmax(-1)

        return {
            "decode": fit(cuda, step, [(272,), (512,)]),
            "mixed": fit(cuda, step, [(272, 2, 128), (512, 2, 128), (272, 4, 256), (272, 2, 256)]),
            "head": fit(cuda, head, [(2,), (512,)]),
            "vision": fit(cuda, vision, [(576,), (2304,)]),
        }


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(count_passes(sys.argv[1])))
