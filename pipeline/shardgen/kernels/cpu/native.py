"""The decoder's operations on a CPU. In torch, a step's small operations and its attention take half of its time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels.batch import Pictures, Prompts, Queries
from shardgen.kernels.checking import TOLERANCE, relative_error
from shardgen.kernels.cpu.library import Library, address, compiled
from shardgen.kernels.device import on_device
from shardgen.kernels.layers import PAGE_SIZE, Activation, KVLayer, Norm, Rotation
from shardgen.kernels.packer import Packer, TokenRuns
from shardgen.kernels.portable import Candidates, Kernels
from shardgen.kernels.sampling import Filters
from shardgen.kernels.step import Chunk, TableWrite

# Query heads that read their common pages together, while those are in the processor's cache.
TILE_LINES = 96
NO_WINDOW = 2**30
WORD_BYTES = 4


class NativeKernels(Kernels):
    """`Kernels` in C, for float32 or bfloat16 on a CPU."""

    def __init__(self, library: Library) -> None:
        super().__init__(in_place_attention=True)
        self._library, self._call = library, library.call
        self._like = torch.empty(0, dtype=library.dtype, device="cpu")
        self.names |= dict.fromkeys(("attention", "vision_attention", "linear", "sampling"), "c")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._library,)

    def candidates(self) -> Candidates:
        """oneDNN has Intel's AMX, and ours do not."""
        return {
            "linear": {"onednn_packed": super().packed, "c": partial(NativeKernels.packed, self)},
            "vision_attention": {"torch": super().attend_pictures, "c": partial(NativeKernels.attend_pictures, self)},
        }

    def packed(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        (width, depth), panel = weight.shape, self._library.panel
        if depth * weight.itemsize % WORD_BYTES:
            return super().packed(weight, bias)
        missing, depth_words = -width % panel, depth * weight.itemsize // WORD_BYTES
        padded = (F.pad(weight, (0, 0, 0, missing)) if missing else weight).contiguous()
        words = self._call("words_for", padded, padded.numel())
        panels = self._like.new_empty(len(padded) // panel, depth_words, words, dtype=torch.int32)
        self._call("pack", padded, len(padded), depth_words, words, panels)
        start = (weight.new_zeros(width + missing) if bias is None else F.pad(bias, (0, missing))).float()

        def linear(x: Tensor) -> Tensor:
            if x.shape[-1] != depth:
                raise ValueError(f"a layer of {depth} inputs was given {x.shape[-1]}")
            out, rows = self._like.new_empty(*x.shape[:-1], width + missing), x.numel() // depth
            if self._call("linear", *_rows(x), rows, depth_words, panels, words, _floats(start), width + missing, out):
                raise MemoryError("there is no room for a product's sums")
            return out[..., :width].contiguous() if missing else out

        return linear

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, None, norm, 1)

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1) -> Tensor:
        return self._norm(x, update, norm, scale)

    def _norm(self, x: Tensor, update: Tensor | None, norm: Norm, scale: float) -> Tensor:
        size, out = x.shape[-1], self._like.new_empty(x.shape)
        self._call(
            *("norm", *_rows(x), x.numel() // size, size, _floats(norm.weight), _floats(norm.bias), *_rows(update)),
            *(out, float(norm.epsilon), float(scale)),
        )
        return out

    def gate(self, gate: Tensor, x: Tensor | None, activation: Activation) -> Tensor:
        if activation == "sigmoid" or (size := gate.shape[-1]) % self._library.lanes:
            return super().gate(gate, x, activation)
        out = self._like.new_empty(gate.shape)
        self._call("gate", *_rows(gate), *_rows(x), gate.numel() // size, size, int(activation == "gelu_tanh"), out)
        return out

    def rotate(self, x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
        x, out = self.norm(x, norm) if norm else x, self._like.new_empty(x.shape)
        cos, sin = rotation.cos.to(x.dtype).contiguous(), rotation.sin.to(x.dtype).contiguous()
        self._call("rotate", *_strided(x), *x.shape, cos, sin, cos.shape[-1], rotation.sections, out)
        return out

    def store(self, k: Tensor, v: Tensor, kv: KVLayer, cells: Tensor) -> None:
        self._call("store", *_strided(k), *_strided(v), cells, *k.shape, kv.keys, kv.values)

    def attend_pictures(self, q: Tensor, k: Tensor, v: Tensor, pictures: Pictures, scale: float) -> Tensor:
        """Each picture's keys and values go into pages of its own, all of which its patches attend to."""
        if q.shape[-1] % self._library.lanes:
            return super().attend_pictures(q, k, v, pictures, scale)
        lengths, (_, owners, offsets) = np.array(pictures.lengths), TokenRuns.of(pictures.lengths)
        first_pages = TokenRuns.of(-(-lengths // PAGE_SIZE)).bounds
        cells, table, starts, lasts = (
            torch.from_numpy(array.astype(np.int32))
            for array in (
                first_pages[owners] * PAGE_SIZE + offsets,
                np.arange(first_pages[-1]),
                first_pages[owners],
                lengths[owners] - 1,
            )
        )
        (kv := KVLayer(k.shape[1], k.shape[2], None)).allocate(len(table), k, self.transposed_keys)
        self.store(k, v, kv, cells)
        return self._attend(q, kv, table, starts, lasts, scale)

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, prompts: Prompts, scale: float) -> Tensor:
        # Under a window, a chunk's earlier tokens are not in the pages.
        if kv.window or kv.head_size % self._library.lanes:
            return super().attend_prompts(q, k, v, kv, prompts, scale)
        if "by token" not in prompts.memo:
            owner = torch.repeat_interleave(prompts.bounds.diff())
            places = torch.arange(len(owner), dtype=torch.int32) + (prompts.pasts - prompts.bounds[:-1])[owner]
            prompts.memo["by token"] = prompts.table_starts[owner], places
        starts, places = prompts.memo["by token"]
        return self._attend(q, kv, prompts.tables[None], starts, places, scale)

    def attend_pages(self, q: Tensor, kv: KVLayer, queries: Queries, scale: float) -> Tensor:
        if kv.head_size % self._library.lanes:
            return super().attend_pages(q, kv, queries, scale)
        return self._attend(q, kv, queries.tables[kv.window], queries.table_starts, queries.places, scale)

    def greedy(self, logits: Tensor) -> Tensor:
        if logits.dtype != self._like.dtype:  # a penalty or a grammar has made them float32
            return super().greedy(logits)
        tokens = torch.empty(len(logits), dtype=torch.int32)
        self._call("greedy", *_rows(logits), *logits.shape, tokens)
        return tokens

    def sample(self, logits: Tensor, filters: Filters, places: NDArray[Any]) -> Tensor:
        tokens, places = torch.empty(len(logits), dtype=torch.int32), np.ascontiguousarray(places, np.uint64)
        table, (wide, stride) = filters.by_line(*logits.shape), _rows(logits.float())
        self._call("sample", _floats(wide), stride, *logits.shape, places.ctypes.data, table.ctypes.data, tokens)
        return tokens

    def _attend(self, q: Tensor, kv: KVLayer, tables: Tensor, starts: Tensor, places: Tensor, scale: float) -> Tensor:
        (queries, heads, size), out = q.shape, self._like.new_empty(q.shape)
        group = heads // kv.heads
        # Smaller tiles where there would be too few to keep every thread busy to the end.
        together = max(1, min(TILE_LINES // group, queries * kv.heads // (6 * torch.get_num_threads())))
        self._call(
            *("attend", *_strided(q), kv.keys, kv.values, tables, starts, places),
            *(queries, kv.heads, group, size, kv.reach or NO_WINDOW, together, out, float(scale)),
        )
        return out


def native_kernels(dtype: torch.dtype) -> NativeKernels | None:
    """None if they do not compile, or if what the compiler made does not compute what torch does."""
    if (library := compiled(dtype)) is None:
        return None
    q, k, v = torch.randn(3, 70, 2, 80, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(dtype)
    weight = v.flatten(1).bfloat16().to(dtype)
    norm, rotation = Norm(k[0, 0].float(), 1e-6), Rotation(k[:, 0].cos(), k[:, 0].sin())
    (packer := Packer({None: 3}, 1, 1, len(q), q.device)).write_tables([TableWrite(0, 0, 0, [2, 0, 1])])
    batch, places = (
        packer.pack([Chunk([0] * len(q), 0, 0)], None),
        np.arange(2 * len(q), dtype=np.uint64).reshape(2, -1),
    )

    def trial(kernels: Kernels, linear: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        (kv := KVLayer(k.shape[1], k.shape[2], None)).allocate(3, k, kernels.transposed_keys)
        assert batch.prompts
        kernels.store(k, v, kv, batch.cells[None])
        mixed = kernels.attend_prompts(kernels.rotate(q, norm, rotation), k, v, kv, batch.prompts, 0.1)
        tokens = kernels.greedy(q[:, 0]), kernels.sample(q[:, 0], Filters(0.7, 20, 0.9), places)
        return linear(kernels.gate(mixed, q, "silu").flatten(1)), torch.stack(tokens)

    native = NativeKernels(library)
    with on_device(q.device):
        ours, theirs = trial(native, native.packed(weight, None)), trial(Kernels(), lambda x: x @ weight.T)
    return native if relative_error(ours[0], theirs[0]) <= TOLERANCE[dtype] and ours[1].equal(theirs[1]) else None


def _floats(tensor: Tensor | None) -> int | None:
    """For an argument that is float32 in either library. The caller keeps the tensor alive."""
    return None if tensor is None else address(tensor, torch.float32)


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    """[tokens, heads, size] with a dense last dimension, and the strides of the other two."""
    token, head, last = x.stride()
    return (x, token, head) if last == 1 else _strided(x.clone(memory_format=torch.contiguous_format))


def _rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """As [rows, size] with a dense last dimension, and the stride of its rows."""
    if x is None:
        return None, 0
    strides = x.stride()
    return (x, strides[0]) if strides[1:] == (1,) else (x.contiguous(), x.shape[-1])
