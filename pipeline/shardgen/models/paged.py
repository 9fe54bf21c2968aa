"""The decoder that the continuous engine calls: a family's layers and vision tower over paged caches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.device import Capture, Download, on_device
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.kernels.packer import Packer
from shardgen.kernels.step import SCRATCH, CacheUpdate, Decodes, Step
from shardgen.models.assistant import LOOKBACK, Assistant
from shardgen.models.blocks import TextModel
from shardgen.models.decoder import CacheSize, CacheSpec, Digest, SampledTokens
from shardgen.models.graphs import DecodeGraphs
from shardgen.models.mtp import Mtp, MtpHead
from shardgen.models.quantized import Fp8Experts, has_fp8
from shardgen.models.vision.base import Vision
from shardgen.types.prepared import EmbeddedMedia, MediaPlaceholder, PreparedRequest

MIN_TRIAL_TOKENS = 256
# A step with drafts is a graph up to this many tokens. A larger one takes the device longer than its launches take.
MAX_CAPTURED_TOKENS = 2048


class Forward(NamedTuple):
    """A step that has been launched, and is waiting for its tokens."""

    step: Step
    logits: Tensor
    hidden: Tensor
    slots: Tensor  # one for each chunk and decode


class Accepted(NamedTuple):
    """The tokens of a step with drafts, which are on the host already."""

    runs: list[list[int]]

    def is_ready(self) -> bool:
        return True

    def wait(self) -> list[list[int]]:
        return self.runs


class PagedDecoder:
    """Runs the scheduler's steps: it owns the KV cache, packs each batch, and calls a `TextModel`."""

    def __init__(self, text_model: TextModel, vision: Vision | None, assistant: Any = None) -> None:
        """`assistant` is a loaded Gemma 4 assistant, or an MTP head."""
        self.text_model, self.vision, self.kernels = text_model, vision, text_model.backend.kernels
        self._mtp = Mtp(assistant, text_model) if isinstance(assistant, MtpHead) else None
        self.assistant = self._mtp or (None if assistant is None else Assistant(assistant, text_model))
        self._like: Tensor = text_model.backbone.embed_tokens.weight.detach()
        self.device = self._like.device
        self.text_model.logits(self._like[:1])  # readies the head now, so that its memory is counted
        self.expect_drafts(0)

    def expect_drafts(self, draft_tokens: int) -> None:
        """Makes room for drafts of up to so many tokens in `spec`, and releases the caches."""
        text_model, vision, self._draft_tokens = self.text_model, self.vision, draft_tokens
        for layer in text_model.delta_layers:
            layer.draft_tokens = draft_tokens
        layers = text_model.kv_layers
        windows = sorted({kv.window for kv in layers}, key=lambda window: window or torch.inf)
        page_bytes = [sum(kv.page_bytes(self._like.dtype) for kv in layers if kv.window == one) for one in windows]
        if vision and page_bytes:  # a running sequence keeps its pictures' embeddings, in case it is prefilled again
            page_bytes[-1] += PAGE_SIZE * self._like[0].nbytes * vision.levels
        slot_bytes = sum(layer.slot_bytes for layer in text_model.delta_layers)
        slot_bytes += self._mtp.slot_bytes if self._mtp else 0
        traffic = sum(layer.decode_bytes for layer in text_model.delta_layers)
        lookback = LOOKBACK * isinstance(self.assistant, Assistant)
        self.spec = CacheSpec(PAGE_SIZE, tuple(windows), tuple(page_bytes), slot_bytes, lookback, traffic)
        self.release()

    @property
    def kernel_names(self) -> dict[str, str]:
        """By operation, for those that this model has."""
        model = self.text_model
        experts = {type(module) for name, module in model.backbone.named_modules() if name.endswith("experts")}
        has = {
            "attention sampling": True,
            "delta_prefill delta_step convolution_step": model.delta_layers,
            "experts": experts - {Fp8Experts},
            "mix_experts_fp8": Fp8Experts in experts,
            "router": experts,
            "vision_stream": self.vision and self.device.type == "cuda",
            "vision_attention": self.vision and "pixel_values" in (self.vision.names or ()),
            "linear_fp8 norm_fp8 gate_fp8 quantize": has_fp8(model.backbone),
        }
        used = [name for names in has if has[names] for name in names.split()]
        return {name: self.kernels.names[name] for name in used} | {
            "linear": self.kernels.names["linear"] if model.backend.pack else "torch",
            "decode": "graphs" if self._graphs else "eager",
        }

    def allocate(self, size: CacheSize) -> None:
        """Makes the caches anew, which drops the graphs. Pages and slots are numbered from 0."""
        slots = size.rows and size.rows + self.spec.prefix_slots(size.rows)
        pools = dict(zip(self.spec.windows, size.pages, strict=True))
        context = self.text_model.backbone.config.max_position_embeddings
        # Without pages there is only filler, whose chunks may have any length.
        longest = max(MIN_TRIAL_TOKENS, min(context, (pools.get(None) or context) * PAGE_SIZE))
        self.size, self.packer = size, Packer(pools, size.rows, slots, longest, self.device, bool(self._mtp))
        self._state_lengths = np.zeros(slots + 1, int)  # by slot: the tokens that are in its recurrent state
        self._graphs: list[DecodeGraphs] = []  # without drafts, and then with them
        self._assistant_graphs: DecodeGraphs | None = None
        for kv in self.text_model.kv_layers:
            kv.allocate(pools[kv.window], self._like, self.kernels.transposed_keys)
        for layer in self.text_model.delta_layers:
            layer.allocate(slots)
        if self.assistant:
            self.assistant.allocate(slots)

    def release(self) -> None:
        """Leaves only the scratch, on which filler can still run."""
        self.allocate(CacheSize(0, (0,) * len(self.spec.windows)))
        torch.cuda.empty_cache()  # hands the blocks back to CUDA, as the next caches have other sizes

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture) -> None:
        rows, hidden, draft_tokens = self.size.rows, self._through_layers, self._draft_tokens
        with on_device(self.device):
            graphs = [DecodeGraphs(hidden, self.packer, capture, rows, rows)]
            if draft_tokens:
                tokens = min(rows * (1 + draft_tokens), MAX_CAPTURED_TOKENS)
                graphs.append(DecodeGraphs(hidden, self.packer, capture, rows, tokens, 1 + draft_tokens))
            if self.assistant:
                self._assistant_graphs = DecodeGraphs(self.assistant.advance, self.packer, capture, rows, rows)
            self._graphs = graphs

    def profile_run(self, step: Step, samples: Sequence[PreparedRequest], sample: Callable[[Tensor], Any]) -> None:
        """Runs a step and the largest vision pass, so that their peak memory can be measured."""
        sample(self.forward(step).logits)
        for request in samples:
            if self.vision and request.media:
                pictures = self.vision.budget // self.vision.patches(request)
                self.embed_media([request] * max(1, pictures))

    @torch.inference_mode()
    def embed_media(self, requests: Sequence[PreparedRequest]) -> list[EmbeddedMedia]:
        if self.vision is None:
            raise ValueError(f"this model takes only tokens, not {', '.join(requests[0].media)}")
        with on_device(self.device):
            embedded, ready = self.kernels.launch_beside(partial(self.vision.embed, requests))
        return [media._replace(ready=ready) for media in embedded]

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        return self.vision.placeholders(request, digest) if self.vision else []

    def forget_media(self) -> None:
        if self.vision:
            self.vision.encoded.clear()

    @torch.inference_mode()
    def forward(self, step: Step) -> Forward:
        with on_device(self.device):
            if step.cache_update:
                self._update_cache(step.cache_update)
            for ready in {chunk.media.ready for chunk in step.chunks if chunk.media and chunk.media.ready}:
                ready.wait()  # the stream does, and not the host
            hidden, batch = self._hidden(step)
            count = len(step.chunks) + (len(step.decodes.slots) if step.decodes else 0)
            logits = self.text_model.logits(hidden)
            return Forward(step, logits, hidden[:count] if step.chunks else hidden, batch.newest.slots[:count])

    @torch.inference_mode()
    def commit(self, forward: Forward, tokens: Tensor) -> SampledTokens:
        hidden, decodes = forward.hidden, forward.step.decodes
        with on_device(self.device):
            sampled: SampledTokens = Download(tokens[:, None])
            if decodes and decodes.drafts:
                chosen = [token for (token,) in sampled.wait()]
                firsts = list(accumulate((1 + len(draft) for draft in decodes.drafts), initial=0))[:-1]
                runs = [_accepted(draft, chosen, first) for draft, first in zip(decodes.drafts, firsts, strict=True)]
                sent = self.packer.send({"lasts": firsts + np.array(list(map(len, runs))) - 1})
                sampled, tokens, hidden = Accepted(runs), tokens[sent["lasts"]], hidden[sent["lasts"]]
            if self.assistant:
                self.assistant.remember(forward.slots, hidden)
            # A sequence whose logits were not finite has one more step, in which NO_TOKEN would be no valid index.
            self.packer.last_tokens[forward.slots] = tokens.clamp(min=0)
            return sampled

    @torch.inference_mode()
    def draft(self, decodes: Decodes, depth: int) -> list[list[int]]:
        """The assistant's guesses at what follows each sequence's last token."""
        assert self.assistant
        with on_device(self.device):
            guesses: list[Tensor] = []
            for ahead in range(depth):
                inputs = self.assistant.looking_back(decodes, ahead)
                if self._assistant_graphs:
                    advance, batch = self._assistant_graphs.load(inputs)
                else:
                    advance = partial(self.assistant.advance, batch := self.packer.pack([], inputs))
                if guesses:
                    batch.tokens[: len(decodes.slots)] = guesses[-1]
                guesses.append(advance().clone())
            return Download(torch.stack(guesses, 1)).wait()

    def _through_layers(self, batch: Batch) -> Tensor:
        return (self._mtp or self.text_model).hidden(batch)

    def _hidden(self, step: Step) -> tuple[Tensor, Batch]:
        chunks, decodes = step.chunks, self._with_buffered(step) if self.text_model.delta_layers else step.decodes
        if decodes and not chunks:
            lengths = [1 + len(draft) for draft in decodes.drafts] or [1]
            for graphs in self._graphs:
                if max(lengths) <= graphs.max_per_sequence and sum(lengths) <= graphs.max_tokens:
                    replay, batch = graphs.load(decodes)
                    return replay(), batch
        batch = self.packer.pack(chunks, decodes)
        return self._through_layers(batch), batch

    def _with_buffered(self, step: Step) -> Decodes | None:
        """Follows what the kernels will write to each slot's recurrent state in this step."""
        for chunk in step.chunks:
            self._state_lengths[chunk.slot] = chunk.start + len(chunk.tokens)
        if not (decodes := step.decodes):
            return None
        assert max(map(len, decodes.drafts), default=0) <= self._draft_tokens, "the buffers have no room for this draft"
        self._state_lengths[SCRATCH] = 0
        buffered = decodes.starts - self._state_lengths[decodes.slots]
        is_written = buffered >= self.text_model.delta_layers[0].write_interval
        self._state_lengths[decodes.slots] += buffered * is_written
        return decodes._replace(buffered=buffered)

    def _update_cache(self, update: CacheUpdate) -> None:
        if update.tables:
            self.packer.write_tables(update.tables)
        copies: dict[Any, dict[int, int]] = {**update.page_copies, "state": update.state_copies}
        if arrays := {name: np.array([[*pairs.values()], [*pairs]]) for name, pairs in copies.items() if pairs}:
            sent = self.packer.send(arrays)
            for kv in self.text_model.kv_layers:
                if (pool := self.spec.windows.index(kv.window)) in sent:
                    kv.copy_pages(*sent[pool])
            for layer in self.text_model.delta_layers if "state" in sent else ():
                layer.copy_slots(*sent["state"])
            if self._mtp and "state" in sent:
                self._mtp.copy_slots(*sent["state"])


def _accepted(draft: Sequence[int], chosen: list[int], first: int) -> list[int]:
    agreed = next((place for place, token in enumerate(draft) if token != chosen[first + place]), len(draft))
    return chosen[first : first + agreed + 1]
