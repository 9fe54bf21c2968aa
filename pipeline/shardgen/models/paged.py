"""The decoder that the continuous engine calls: a family's layers and vision tower over paged caches."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardgen.kernels.batch import Batch, Packer
from shardgen.kernels.device import on_device, upload
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.kernels.linear import TowerMode
from shardgen.models.assistant import LOOKBACK, Assistant
from shardgen.models.blocks import Stack
from shardgen.models.decoder import CacheSpec, Choose, Digest
from shardgen.models.graphs import Capture, DecodeGraphs
from shardgen.models.vision import Vision
from shardgen.records import SCRATCH, EmbeddedMedia, Mark, Prepared, Span

# Filler goes in prompts of this length, so that its attention costs little.
FILLER_TOKENS = 256
# A step with drafts is a graph up to this many tokens. Drafts seldom pay in a larger one.
MOST_CAPTURED_TOKENS = 512


class PagedDecoder:
    def __init__(self, stack: Stack, vision: Vision | None, assistant: Any = None) -> None:
        """`assistant` is a loaded Gemma 4 assistant."""
        self.stack, self.vision = stack, vision
        self._in_tower = (
            TowerMode(stack.backend.kernels, vision.tower) if vision and stack.backend.pack else nullcontext()
        )
        self.assistant = None if assistant is None else Assistant(assistant, stack)
        self._like: Tensor = stack.backbone.embed_tokens.weight.detach()
        windows = sorted({kv.window for kv in stack.kv_layers}, key=lambda window: window or torch.inf)
        page_bytes = [
            sum(kv.page_bytes(self._like.dtype) for kv in stack.kv_layers if kv.window == window) for window in windows
        ]
        if vision and page_bytes:  # a running row keeps its pictures' embeddings, in case it is prefilled again
            page_bytes[-1] += PAGE_SIZE * self._like[0].nbytes
        slot_bytes = sum(layer.slot_bytes for layer in stack.delta_layers)
        self.spec = CacheSpec(PAGE_SIZE, tuple(windows), tuple(page_bytes), slot_bytes, LOOKBACK * bool(self.assistant))
        self.stack.logits(self._like[:1])  # readies the head now, so that its memory is counted
        self.release()

    @property
    def kernel_names(self) -> dict[str, str]:
        names = self.stack.backend.kernels.names
        return {
            **(names if self.stack.delta_layers else {"attention": names["attention"]}),
            "linear": names["linear"] if self.stack.backend.pack else "torch",
            "decode": "graphs" if self._graphs else "eager",
        }

    def allocate(self, pages: Sequence[int], rows: int) -> None:
        """Makes the caches anew, with so many pages in each pool. Pages and slots are numbered from 0."""
        slots = rows and rows + self.spec.prefix_slots(rows)
        pools = dict(zip(self.spec.windows, pages, strict=True))
        self._graphs: DecodeGraphs | None = None
        self._draft_graphs: DecodeGraphs | None = None
        self._packer, self._rows = Packer(pools, slots, self._like.device), rows
        for kv in self.stack.kv_layers:
            kv.allocate(pools[kv.window], self._like, self.stack.backend.kernels.transposed_keys)
        for layer in self.stack.delta_layers:
            layer.allocate(slots)
        if self.assistant:
            self.assistant.allocate(slots)

    def release(self) -> None:
        """Leaves only the scratch, on which filler can still run."""
        self.allocate([0] * len(self.spec.windows), 0)

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture, draft_tokens: int = 0) -> None:
        packer, filler, slots = self._packer, self._filler(1, start=1), self._rows
        tokens = slots if self.stack.delta_layers else max(slots, min(slots * (1 + draft_tokens), MOST_CAPTURED_TOKENS))
        with on_device(self._like.device):
            buffer = packer.static_buffer(tokens, self.stack.backbone.config.max_position_embeddings)
            graphs = DecodeGraphs(self.stack.hidden, packer, buffer, filler, tokens, capture)
            if self.assistant:
                self._draft_graphs = DecodeGraphs(self.assistant.advance, packer, buffer, filler, slots, capture)
            self._graphs = graphs

    def rehearse(self, rows: int, tokens: int, samples: Sequence[Prepared], choose: Choose) -> None:
        """Does each stage at its largest, so that its peak memory can be measured."""
        self.logits([], pad_to=tokens)
        self.step([self._filler(1, start=1)] * rows, choose)
        for sample in samples:
            if self.vision and sample.media:
                self.embed_media([sample] * max(1, min(rows, self.vision.budget // self.vision.patches(sample.media))))

    @torch.inference_mode()
    def embed_media(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]:
        if self.vision is None:
            raise ValueError(f"this model takes only tokens, not {', '.join(requests[0].media)}")
        with on_device(self._like.device), self._in_tower:
            return self.vision.embed(requests)

    def marks(self, request: Prepared, digest: Digest) -> list[Mark]:
        return self.vision.marks(request, digest) if self.vision else []

    def media_work(self, request: Prepared) -> int:
        assert self.vision
        return self.vision.patches(request.media) * self.vision.weights // self.stack.weights

    def forget_media(self) -> None:
        if self.vision:
            self.vision.encoded.clear()

    @torch.inference_mode()
    def step(self, spans: Sequence[Span], choose: Choose, pad_to: int = 0) -> list[list[int]]:
        with on_device(self._like.device):
            hidden, batch = self._hidden(spans, pad_to)
            chosen = choose(self.stack.logits(hidden))  # the step's one wait for the device
            drafts = [span.tokens[1:] if not span.is_prompt else () for span in spans]
            firsts = list(accumulate((1 + len(draft) for draft in drafts), initial=0))[:-1]
            runs = [
                _accepted(draft, chosen[first : first + len(draft) + 1])
                for draft, first in zip(drafts, firsts, strict=True)
            ]
            if batch and batch.commits:
                kept = self._upload(list(map(len, runs)))
                while batch.commits:
                    batch.commits.pop()(kept)
            if self.assistant:
                lasts = self._upload([first + len(run) - 1 for first, run in zip(firsts, runs, strict=True)])
                self.assistant.hidden[self._upload([span.slot for span in spans])] = hidden[lasts]
            return runs

    @torch.inference_mode()
    def draft(self, spans: Sequence[Span], depth: int) -> list[list[int]]:
        """The assistant's guesses at what follows each span's first token."""
        assert self.assistant
        with on_device(self._like.device):
            spans = self.assistant.spans_for(spans)
            graphs = self._draft_graphs
            advance = graphs.load(spans) if graphs else partial(self.assistant.advance, self._packer.pack(spans))
            return torch.stack([advance().clone() for _ in range(depth)], 1).tolist()

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], pad_to: int = 0) -> Tensor:
        """[queries, vocabulary]: after each prompt, or after each token of a decode step."""
        with on_device(self._like.device):
            return self.stack.logits(self._hidden(spans, pad_to)[0])

    def _hidden(self, spans: Sequence[Span], pad_to: int) -> tuple[Tensor, Batch | None]:
        tokens, is_decoding = sum(len(span.tokens) for span in spans), bool(spans and not spans[0].is_prompt)
        if is_decoding and self._graphs and tokens <= (len(spans) if self.stack.delta_layers else self._graphs.rows):
            # Without recurrent state, a drafted token is just another row that has the same pages.
            singles = (
                [
                    span._replace(tokens=[token], start=place)
                    for span in spans
                    for place, token in enumerate(span.tokens, span.start)
                ]
                if tokens > len(spans)
                else spans
            )
            return self._graphs.load(singles)(), None
        missing = pad_to - tokens
        filler = [self._filler(min(FILLER_TOKENS, missing - done)) for done in range(0, missing, FILLER_TOKENS)]
        batch = self._packer.pack([*spans, *filler])
        for kv in self.stack.kv_layers if any(batch.past_lengths) else ():
            kv.copy_pages(*batch.page_copies[kv.window].long())
        return self.stack.hidden(batch)[: tokens if is_decoding else len(spans)], batch

    def _upload(self, numbers: list[int]) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.int32), self._like.device)

    def _filler(self, tokens: int, start: int = 0) -> Span:
        table = [SCRATCH] * ((start + tokens) // PAGE_SIZE + 1)
        return Span([0] * tokens, start, [table] * len(self.spec.windows), SCRATCH)


def _accepted(draft: Sequence[int], chosen: list[int]) -> list[int]:
    return chosen[: 1 + next((place for place, token in enumerate(draft) if token != chosen[place]), len(draft))]
