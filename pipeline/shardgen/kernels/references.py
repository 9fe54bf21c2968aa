"""Plain float32 statements of what the fast kernels must compute."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs and final state. q, k, v: [rows, tokens, heads, size]; log decay g, beta: [rows, tokens, heads]."""
    q, k, v, g, beta = (tensor.float() for tensor in (q, k, v, g, beta))
    q, k = F.normalize(q, dim=-1) * q.shape[-1] ** -0.5, F.normalize(k, dim=-1)
    state = q.new_zeros(q.shape[0], q.shape[2], k.shape[-1], v.shape[-1])
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        correction = (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * correction[:, :, None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, dim=1), state


def causal_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Depthwise, then SiLU. x: [rows, channels, tokens]; weight: [channels, width]."""
    padded = F.pad(x.float(), (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight.float()[:, None], groups=len(weight)))
