"""Before any row trusts the GPU's kernels, the engine answers a few requests whose logits are known.

It does so twice: eagerly, with each operation held against torch's, and then through the graphs, with the logits held
against the model's own forward pass.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgen.engine import sequence
from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.drafting import DecodesOf
from shardgen.engine.output import SequenceOutput
from shardgen.engine.pacing import StepCost
from shardgen.engine.planner import Limits
from shardgen.engine.sampling import logprobs
from shardgen.engine.scheduler import MAX_CHUNKS_WITH_STATE
from shardgen.engine.sizing import CacheSizer
from shardgen.kernels import fp8
from shardgen.kernels.checking import OperationCheck
from shardgen.kernels.device import inputs_for, on_device
from shardgen.kernels.layers import BUFFERED_UPDATES, PAGE_SIZE
from shardgen.kernels.packer import MIN_SAVED_PAGES
from shardgen.models.blocks import experts_of
from shardgen.models.paged import PagedDecoder
from shardgen.models.quantized import Fp8Experts, Fp8Linear, has_fp8
from shardgen.types.answer import Failure
from shardgen.types.prepared import PreparedRequest

OUTPUT_TOKENS, MAX_OUTPUT_TOKENS = 8, 16
# Small enough that the long request is cut into chunks, which share steps with the others' decodes.
STEP_TOKENS = 256
# The long request ends this far past the sliding window, unless that is wider than the next.
TOKENS_PAST_WINDOW = 70
MAX_WINDOW = 8192
# A step of so many tokens takes the FP8 products' largest tiles, even with 512 experts.
LARGE_STEP_TOKENS = 520
# In 16 bits, an expert's largest tile takes over when it has so many tokens on average.
LARGE_EXPERT_TOKENS = 100
# Comparing logits takes 16 bytes for each, so it gets this many lines at a time.
COMPARED_LINES = 256
# For the median of a request's `logit_errors`. docs/development/gpu-checks.md compares it with noise and real faults.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.1}
# Some models make more of rounding than that. They get this many times what it does to their own forward pass.
NOISE_FACTOR = 3
# The model's own forward pass has the FP8 weights but plain activations. What quantizing those does is measured too.
FP8_TOLERANCE, FP8_NOISE_FACTOR = 0.15, 2


class CanaryError(Exception):
    """The decoder does not compute the model."""

    def __init__(self, message: str, operation: str | None = None) -> None:
        super().__init__(message)
        self.operation = operation  # the kernel at fault, if that is known


class Canary:
    """A start-up test of a decoder on a GPU, which `build_engine` runs."""

    def __init__(
        self, decoder: PagedDecoder, model: Any, samples: Sequence[PreparedRequest], draft_tokens: int, budget: int
    ) -> None:
        """`samples` are short requests, and one is text alone. The decoder's caches are overwritten."""
        self._decoder, self._model, self._draft_tokens, self._budget = decoder, model, draft_tokens, budget
        text = max((sample for sample in samples if not sample.media), key=lambda sample: sample.length).tokens
        window = max([window for window in decoder.spec.windows if window and window <= MAX_WINDOW], default=0)
        long = list(islice(cycle(text), max(window, MIN_SAVED_PAGES * PAGE_SIZE) + TOKENS_PAST_WINDOW))
        # The long ones share all but their ends.
        self._short = self._fitting(samples)
        self._long = self._fitting([PreparedRequest(0, long + text[start : start + 3], 0) for start in range(3)])
        # Each starts with a token of its own, so that they share no prefix.
        count = min(-(-large_step_tokens(model) // LARGE_STEP_TOKENS), decoder.size.rows)
        large = self._fitting([PreparedRequest(0, [n, *long[1:LARGE_STEP_TOKENS]], 0) for n in range(count)])
        self._large = [replace(request, max_new_tokens=1) for request in large]
        # A full batch can take several steps to prefill, and its first rows must still be decoding after that.
        steps = 2 + -(-decoder.size.rows // min(MAX_CHUNKS_WITH_STATE, max(1, (budget - decoder.size.rows) // 3)))
        self._tiny = [
            PreparedRequest(0, (text * 6)[start : start + 3], min(steps, MAX_OUTPUT_TOKENS)) for start in range(3)
        ]
        if not self._short:
            raise MemoryError("the cache cannot hold a few short requests")

    def check_operations(self) -> float:
        """Before graphs are captured. Returns the worst operation's error."""
        check = OperationCheck(self._decoder.kernels, self._model.dtype)

        @contextmanager
        def checked_step() -> Iterator[None]:
            try:
                with check.watching():
                    yield
            finally:  # a fault also explains a step that failed
                if check.fault:
                    raise CanaryError(f"the first operation to go wrong: {check.fault}", check.operation)

        with torch.inference_mode(), on_device(self._decoder.device):
            check.check_sampling(len(self._model.get_input_embeddings().weight), self._decoder.device)
        self._answer([self._short, self._long], STEP_TOKENS, lambda *_: None, checked_step)
        self._answer([self._large], self._budget, lambda *_: None, checked_step)
        return check.worst

    def check_logits(self) -> float:
        """Returns the worst request's error. The second run fills the batch, and so takes the largest graph."""
        full_batch = list(islice(cycle(self._tiny), self._decoder.size.rows))
        return max(self._compare([self._short, self._long], STEP_TOKENS), self._compare([full_batch], self._budget))

    def check_pictures(self) -> None:
        """For a vision tower that is new to us, on any device."""
        if not (pictures := [request for request in self._short if request.media]):
            raise CanaryError("there is no trial picture")
        self._compare([pictures], self._budget)

    def _compare(self, waves: list[list[PreparedRequest]], budget: int) -> float:
        requests = [request for wave in waves for request in wave]
        distinct = {id(request): request for request in requests}
        expected = {
            key: reference_logits(self._model, request, _forced(request)[:-1]) for key, request in distinct.items()
        }
        errors: list[dict[int, float]] = [{} for _ in requests]  # by place; one after a wrong guess is replaced later

        def compare(places: list[tuple[int, int]], logits: Tensor) -> None:
            for start in range(0, len(places), COMPARED_LINES):
                some, ours = places[start : start + COMPARED_LINES], logits[start : start + COMPARED_LINES]
                theirs = torch.stack([expected[id(requests[key])][place] for key, place in some])
                for (key, place), error in zip(some, logit_errors(ours, theirs).tolist(), strict=True):
                    errors[key][place] = error

        self._answer(waves, budget, compare)
        # The median, as rounding now and then sends a token to other experts.
        medians, limits = [statistics.median(by_place.values()) for by_place in errors], dict[int, float]()
        tolerance = FP8_TOLERANCE if has_fp8(self._model) else TOLERANCE[self._model.dtype]
        for request, error in zip(requests, medians, strict=True):
            if error > (limit := tolerance) and id(request) not in limits:
                limits[id(request)] = max(limit, allowed_noise(self._model, request))
            if error > (limit := limits.get(id(request), limit)):
                raise CanaryError(
                    f"each operation is right alone, but the logits for {request.length} tokens"
                    f"{' with a picture' if request.media else ''}, among {len(requests)} requests, differ from the "
                    f"model's own by {error:.2g}, where rounding explains {limit:.2g}"
                )
        return max(medians)

    def _answer(
        self,
        waves: list[list[PreparedRequest]],
        budget: int,
        compare: Callable[[list[tuple[int, int]], Tensor], None],
        around_step: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Each wave joins a step after the one before. `compare` gets each line's request and index, and the logits."""
        decoder, forced = self._decoder, [_forced(request) for wave in waves for request in wave]

        def sampler(outputs: Sequence[SequenceOutput], drafts: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
            places = [
                (output.key, len(output.tokens) + ahead)
                for output, draft in zip(outputs, drafts or [()] * len(outputs), strict=True)
                for ahead in range(len(draft) + 1)
            ]
            compare(places, logits)
            return torch.tensor([forced[key][place] for key, place in places], dtype=torch.int32, device=logits.device)

        def fail(failure: Failure) -> None:
            raise (MemoryError if failure.status == "oom" else CanaryError)(failure.message)

        # With so wide a rectangle all requests are admitted at once, and the step's budget alone cuts them.
        limits = Limits(decoder.size.rows, 2**31, 2**31, step_tokens=min(budget, self._budget))
        drafter = ScriptedDrafter(decoder, forced, self._draft_tokens) if self._draft_tokens else None
        sizer = CacheSizer(decoder.spec, decoder.size)
        engine = ContinuousEngine(decoder, sizer, limits, lambda *_, **__: None, fail, sampler, logprobs, drafter)
        engine.scheduler.allocator.take_highest_first()  # where an offset would overflow
        keys = iter(range(len(forced)))
        while waves or engine.busy:
            engine.add([replace(request, key=next(keys)) for request in (waves[0] if waves else ())])
            waves = waves[1:]
            with around_step():
                if failure := next((done.failure for done in engine.step() if done.failure), None):
                    fail(failure)

    def _fitting(self, requests: Sequence[PreparedRequest]) -> list[PreparedRequest]:
        decoder, context = self._decoder, self._model.config.get_text_config().max_position_embeddings
        output = OUTPUT_TOKENS + BUFFERED_UPDATES * bool(decoder.spec.slot_bytes)  # until the state is written
        return [
            replace(request, max_new_tokens=output)
            for request in requests
            if (length := request.length + output) <= context and decoder.spec.holds(decoder.size, length)
        ]


class ScriptedDrafter:
    """On every other step it drafts two right tokens and a wrong one. An assistant runs too, for its kernels' sake."""

    def __init__(self, decoder: PagedDecoder, forced: list[list[int]], draft_tokens: int) -> None:
        self.cost, self._decoder, self._forced, self._length = StepCost(1), decoder, forced, min(3, draft_tokens)
        self._drafts_now = cycle([True, False])

    def propose(self, rows: list[sequence.Sequence], decodes_of: DecodesOf) -> list[list[int]]:
        if not next(self._drafts_now):
            return [[] for _ in rows]
        if self._decoder.assistant:
            self._decoder.draft(decodes_of(rows), 1)
        return [[*self._forced[row.key][len(row.output.tokens) :][:2], 0][: self._length] for row in rows]

    def learn(self, row: sequence.Sequence, draft: list[int], new_tokens: list[int]) -> None:
        pass

    def retire(self, row: sequence.Sequence) -> None:
        pass


def large_step_tokens(model: Any) -> int:
    """Of a step that takes the largest tiles. 0 if the model's kernels have only one size of tile."""
    count, top_k = experts_of(model.config)
    return max(LARGE_STEP_TOKENS * has_fp8(model), LARGE_EXPERT_TOKENS * count // max(1, top_k))


def logit_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each position, the difference as a share of the logits' spread. A common offset changes no choice."""
    return ((ours.float() - theirs.float()).std(-1) / theirs.float().std(-1)).nan_to_num(torch.inf, torch.inf)


@torch.inference_mode()
def reference_logits(model: Any, request: PreparedRequest, generated: Sequence[int]) -> Tensor:
    """[len(generated) + 1, vocabulary]: after the prompt, and after each generated token."""
    tokens = torch.tensor([[*request.tokens, *generated]])
    per_token = {name: F.pad(tensor, (0, len(generated))) for name, tensor in request.per_token.items()}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **per_token, **request.media}
    inputs = inputs_for(model, inputs, request.normalisations)
    logits: Tensor = model(**inputs, use_cache=False, logits_to_keep=len(generated) + 1).logits[0]
    return logits


def allowed_noise(model: Any, request: PreparedRequest) -> float:
    """From how far the model's own logits move when each linear layer's numbers are rounded another way."""
    generated, generator = _forced(request)[:-1], torch.Generator(model.device).manual_seed(0)
    expected = reference_logits(model, request, generated)

    def jitter(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        noise = torch.empty_like(output, dtype=torch.float32).uniform_(-1, 1, generator=generator)
        return (output * (1 + noise * torch.finfo(output.dtype).eps)).to(output.dtype)

    def quantize(module: nn.Module, inputs: Any) -> tuple[Any, ...]:
        return fp8.dequantize(fp8.quantize(inputs[0], "row"), inputs[0].dtype), *inputs[1:]

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear | Fp8Linear):
                hooks.enter_context(module.register_forward_hook(jitter))
            if isinstance(module, Fp8Linear | Fp8Experts):
                hooks.enter_context(module.register_forward_pre_hook(quantize))
        noise = logit_errors(reference_logits(model, request, generated), expected)
    return (FP8_NOISE_FACTOR if has_fp8(model) else NOISE_FACTOR) * float(noise.median().nan_to_num(0, 0))


def _forced(request: PreparedRequest) -> list[int]:
    """The output that a request is given: its own last tokens, as the model's choice could be a media placeholder."""
    return list(islice(cycle(request.tokens[-4:]), request.max_new_tokens))
