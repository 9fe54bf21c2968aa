"""The decoder that the continuous engine calls: a family's layers and vision tower over paged caches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardgen.kernels.batch import Packer
from shardgen.kernels.device import on_device
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.models.blocks import Stack
from shardgen.models.decoder import NO_TOKEN, CacheSpec
from shardgen.models.graphs import Capture, DecodeGraphs
from shardgen.models.vision import Vision
from shardgen.records import SCRATCH, EmbeddedMedia, Prepared, Span

# Filler goes in prompts of this length, so that its attention costs little.
FILLER_TOKENS = 256


class PagedDecoder:
    def __init__(self, stack: Stack, vision: Vision | None) -> None:
        self.stack, self.vision = stack, vision
        self._like: Tensor = stack.backbone.embed_tokens.weight.detach()
        windows = sorted({kv.window for kv in stack.kv_layers}, key=lambda window: window or torch.inf)
        page_bytes = [
            sum(kv.page_bytes(self._like.dtype) for kv in stack.kv_layers if kv.window == window) for window in windows
        ]
        if vision and page_bytes:  # a running row keeps its pictures' embeddings, in case it is prefilled again
            page_bytes[-1] += PAGE_SIZE * self._like[0].nbytes
        slot_bytes = sum(layer.slot_bytes for layer in stack.delta_layers)
        self.spec = CacheSpec(PAGE_SIZE, tuple(windows), tuple(page_bytes), slot_bytes)
        self.release()

    @property
    def kernel_names(self) -> dict[str, str]:
        names = self.stack.backend.kernels.names
        return {
            **(names if self.stack.delta_layers else {"attention": names["attention"]}),
            "linear": "onednn_packed" if self.stack.backend.pack else "torch",
            "decode": "graphs" if self._graphs else "eager",
        }

    def allocate(self, pages: Sequence[int], slots: int) -> None:
        """Makes the caches anew, with so many pages in each pool. Pages and slots are numbered from 0."""
        pools = dict(zip(self.spec.windows, pages, strict=True))
        self._graphs: DecodeGraphs | None = None
        self._packer, self._slots = Packer(pools, slots, self._like.device), slots
        for kv in self.stack.kv_layers:
            kv.allocate(pools[kv.window], self._like, self.stack.backend.kernels.transposed_keys)
        for layer in self.stack.delta_layers:
            layer.allocate(slots)

    def release(self) -> None:
        """Leaves only the scratch, on which filler can still run."""
        self.allocate([0] * len(self.spec.windows), 0)

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture) -> None:
        with on_device(self._like.device):
            buffer = self._packer.static_buffer(self._slots, self.stack.backbone.config.max_position_embeddings)
            filler = self._filler(1, start=1)
            self._graphs = DecodeGraphs(self.stack.hidden, self._packer, buffer, filler, self._slots, capture)

    def rehearse(self, rows: int, tokens: int, samples: Sequence[Prepared]) -> None:
        """Does each stage at its largest, so that its peak memory can be measured."""
        self.step([], pad_to=tokens)
        self.step([self._filler(1, start=1)] * rows)
        for sample in samples:
            if self.vision and sample.media:
                patches = sum(piece.patches for piece in self.vision.pieces(sample.media))
                self.embed_media([sample] * max(1, min(rows, self.vision.budget // patches)))

    @torch.inference_mode()
    def embed_media(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]:
        if self.vision is None:
            raise ValueError(f"this model takes only tokens, not {', '.join(requests[0].media)}")
        return self.vision.embed(requests)

    @torch.inference_mode()
    def step(self, spans: Sequence[Span], pad_to: int = 0) -> list[int]:
        best, tokens = self.logits(spans, pad_to).max(-1)
        return torch.where(best.isfinite(), tokens, NO_TOKEN).tolist()  # the step's one wait for the device

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], pad_to: int = 0) -> Tensor:
        """[spans, vocabulary], at each span's last token."""
        with on_device(self._like.device):
            if self._graphs and spans and spans[0].start:
                return self.stack.logits(self._graphs.run(spans))
            missing = pad_to - sum(len(span.tokens) for span in spans)
            filler = [self._filler(min(FILLER_TOKENS, missing - done)) for done in range(0, missing, FILLER_TOKENS)]
            return self.stack.logits(self.stack.hidden(self._packer.pack([*spans, *filler])))[: len(spans)]

    def _filler(self, tokens: int, start: int = 0) -> Span:
        table = [SCRATCH] * ((start + tokens) // PAGE_SIZE + 1)
        return Span([0] * tokens, start, [table] * len(self.spec.windows), SCRATCH)
