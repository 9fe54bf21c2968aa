"""The decoder's operations on a CPU. In torch, a step's small operations and its attention take half of its time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.cpu.library import Library
from shardgen.kernels.layers import PAGE_SIZE, Activation, KVLayer, Norm, Rotation
from shardgen.kernels.portable import Kernels

HEADS_AT_ONCE = 4  # as in kernels.c
# A longer prompt is faster in torch's blocked attention than a token at a time.
LONGEST_BY_TOKEN = 256


class NativeKernels(Kernels):
    def __init__(self, library: Library) -> None:
        super().__init__(in_place_attention=True)
        self._library, self._call = library, library.call
        self.names |= {"attention": "c", "linear": "c"}

    def packed(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        (width, depth), panel = weight.shape, self._library.panel
        missing = -width % panel
        panels = F.pad(weight, (0, 0, 0, missing)).view(-1, panel, depth).mT.contiguous()
        start = weight.new_zeros(width + missing) if bias is None else F.pad(bias, (0, missing))

        def linear(x: Tensor) -> Tensor:
            if x.shape[-1] != depth or x.dtype != torch.float32:
                raise ValueError(f"a layer of {depth} float32 inputs was given {x.shape[-1]} of {x.dtype}")
            rows = _rows(x)
            out = x.new_empty(*x.shape[:-1], len(start))
            self._call("linear", rows, rows.stride(0), len(rows), depth, panels, start, len(start), out)
            return out[..., :width].contiguous() if missing else out

        return linear

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows, out = _rows(x), x.new_empty(x.shape)
        self._call("norm", rows, rows.stride(0), *rows.shape, norm.weight, None, 0, out, float(norm.epsilon), 1.0)
        return out

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1) -> Tensor:
        update, out = _rows(update), x.new_empty(x.shape)
        self._call(
            "norm",
            x,
            x.stride(0),
            *x.shape,
            norm.weight,
            update,
            update.stride(0),
            out,
            float(norm.epsilon),
            float(scale),
        )
        return out

    def gate(self, gate: Tensor, x: Tensor | None, activation: Activation) -> Tensor:
        if activation == "sigmoid" or gate.shape[-1] % self._library.lanes:
            return super().gate(gate, x, activation)
        gates, rows, out = _rows(gate), None if x is None else _rows(x), gate.new_empty(gate.shape)
        stride, is_gelu = 0 if rows is None else rows.stride(0), int(activation == "gelu_tanh")
        self._call("gate", gates, gates.stride(0), rows, stride, *gates.shape, is_gelu, out)
        return out

    def rotate(self, x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
        x, out = self.norm(x, norm) if norm else x, x.new_empty(x.shape)
        cos, sin = rotation.cos.contiguous(), rotation.sin.contiguous()
        self._call("rotate", x, *x.stride()[:2], *x.shape, cos, sin, cos.shape[-1], out)
        return out

    def store(self, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch) -> None:
        self._call("store", k.contiguous(), v, *v.stride()[:2], batch.cells[kv.window], *k.shape, kv.keys, kv.values)

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
        # Under a window, a prompt's earlier tokens are not in the pages.
        if kv.window or kv.head_size % self._library.lanes or max(batch.prompt_lengths) > LONGEST_BY_TOKEN:
            return super().attend_prompts(q, k, v, kv, batch, scale)
        if "by token" not in batch.memo:
            owner = torch.repeat_interleave(batch.bounds.diff())
            places = torch.arange(len(owner), dtype=torch.int32) + (batch.pasts - batch.bounds[:-1])[owner]
            batch.memo["by token"] = batch.table_starts[None][owner], places
        starts, places = batch.memo["by token"]
        return self._attend(q, kv, batch.tables, starts, places, scale)

    def attend_newest(self, q: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
        if kv.head_size % self._library.lanes:
            return super().attend_newest(q, kv, batch, scale)
        return self._attend(q, kv, batch.tables, batch.table_starts[kv.window], batch.newest, scale)

    def _attend(self, q: Tensor, kv: KVLayer, tables: Tensor, starts: Tensor, places: Tensor, scale: float) -> Tensor:
        (queries, heads, size), threads = q.shape, torch.get_num_threads()
        longest = int(places.numpy().max()) + PAGE_SIZE
        scratch, out = q.new_empty(threads, HEADS_AT_ONCE, longest), q.new_empty(q.shape)
        self._call(
            *("attend", q.contiguous(), kv.keys, kv.values, tables, starts, places),
            *(queries, kv.heads, heads // kv.heads, size, kv.reach or 2**30, scratch, threads, longest, out),
            float(scale),
        )
        return out


def _rows(x: Tensor) -> Tensor:
    """[rows, size], with a dense last dimension."""
    x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()
