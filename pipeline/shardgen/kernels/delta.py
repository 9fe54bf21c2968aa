"""The gated delta rule and its convolution in plain torch, in float32: the CPU path, and the gate's reference.

For each head and token: state *= exp(g); state += outer(k, beta * (v - k @ state)); output = q @ state.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.kernels.device import upload

CHUNK = 64  # as in fla
UNIT_EPSILON = 1e-6


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Causal and depthwise, then SiLU. x: [..., tokens, channels]; weight: [channels, width]."""
    tokens, width = x.shape[-2], weight.shape[1]
    padded, taps = F.pad(x.float(), (0, 0, width - 1, 0)), weight.float().T.contiguous()
    output = padded[..., :tokens, :] * taps[0]
    for tap in range(1, width):
        output.addcmul_(padded[..., tap : tap + tokens, :], taps[tap])
    return F.silu(output, inplace=True)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One row, by default from an empty state: its outputs and final state. q, k, v: [tokens, heads, size]."""
    q, k = _unit_heads(q, k, v.shape[1])
    state = q.new_zeros(v.shape[1], k.shape[-1], v.shape[-1]) if state is None else state
    outputs = []
    by_head = (tensor.float().transpose(0, 1).split(CHUNK, 1) for tensor in (q, k, v, g[..., None], beta[..., None]))
    for q, k, v, g, beta in zip(*by_head, strict=True):
        total = g.cumsum(1)  # [heads, chunk, 1]: the log decay since the chunk began
        between = (total - total.mT).tril().exp().tril()  # [i, j]: the decay from token j to token i
        # Each token's write depends on those before it in the chunk, which makes a triangular system.
        writes = torch.linalg.solve_triangular(
            beta * between * (k @ k.mT), beta * (v - total.exp() * (k @ state)), upper=False, unitriangular=True
        )
        outputs.append(total.exp() * (q @ state) + (between * (q @ k.mT)) @ writes)
        state = total[:, -1:].exp() * state + (k * (total[:, -1:] - total).exp()).mT @ writes
    return torch.cat(outputs, 1).transpose(0, 1), state


def delta_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each row, updating `state` in place: its outputs and its writes. q, k, v: [rows, heads, size]."""
    q, k = (tensor[..., None, :] for tensor in _unit_heads(q, k, v.shape[1]))
    state *= g.exp()[..., None, None]
    writes = beta.float()[..., None, None] * (v.float()[..., None, :] - k @ state)
    return (q @ state.addcmul_(k.mT, writes))[..., 0, :], writes[..., 0, :]


def replay(keys: Tensor, writes: Tensor, decays: Tensor, state: Tensor) -> None:
    """Applies earlier steps' updates to `state`. keys, writes: [rows, updates, heads, size]."""
    since = decays.flip(1).cumsum(1).flip(1)  # the log decay from each update's start to the end
    faded = (writes * (since - decays).exp()[..., None]).transpose(1, 2)
    state *= since[:, 0, :, None, None].exp()
    state.flatten(0, 1).baddbmm_(_unit(keys, writes.shape[2]).permute(0, 2, 3, 1).flatten(0, 1), faded.flatten(0, 1))


@torch.inference_mode(False)  # fla remembers what it derives from a tensor only if that is no inference tensor
def fla_borders(lengths: list[int], device: torch.device) -> dict[str, Tensor]:
    """The arguments that keep state from running on from one prompt into the next.

    Without `chunk_indices` fla would work them out on the host, and wait for the device to take them in every layer.
    """
    chunks = [(prompt, chunk) for prompt, length in enumerate(lengths) for chunk in range(-(-length // CHUNK))]
    on_host = {"cu_seqlens": torch.tensor([0, *lengths]).cumsum(0), "chunk_indices": torch.tensor(chunks)}
    return {name: upload(tensor, device) for name, tensor in on_host.items()}


def _unit_heads(q: Tensor, k: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    return _unit(q, value_heads) * q.shape[-1] ** -0.5, _unit(k, value_heads)


def _unit(x: Tensor, value_heads: int) -> Tensor:
    """Normalised, and each head repeated for the value heads that it serves."""
    x = x.float()
    x = x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()
    return x.repeat_interleave(value_heads // x.shape[-2], -2)
