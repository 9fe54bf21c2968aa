"""Times both engines on random weights of true size, and holds the continuous one against the device's ceilings."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click
import torch
from random_models import WORKLOADS, Workload, random_model

from shardgen.engine.base import Engine
from shardgen.engine.build import Wishes, build_engine
from shardgen.engine.planner import Limits
from shardgen.kernels.device import choose_devices, choose_dtype, pixels_as, recover, staged
from shardgen.models.assistant import DEFAULT_TOKENS
from shardgen.models.loading import LoadedModel
from shardgen.records import Prepared, Span

TARGET_RATIO = 4
TARGET_BANDWIDTH_SHARE = 0.7
# Wide enough that `padded` fills its groups, and so really runs at the batch size.
PADDING_RATIO = 16
TOKENS_A_ROW = 512


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    outcome = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return outcome, time.perf_counter() - started


def measure_ceilings(device: torch.device, dtype: torch.dtype, tiny: bool) -> tuple[float, float]:
    """Bytes a second in a large copy, counting both directions, and operations a second in a large product."""
    side = 256 if tiny else 8192
    source, target = torch.ones(2, 16 * side * side, dtype=dtype, device=device)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    copy, product = (
        min(timed(work)[1] for _ in range(20)) for work in (lambda: target.copy_(source), lambda: matrix @ matrix.T)
    )
    return 2 * source.nbytes / copy, 2 * side**3 / product


class Meter:
    """Sorts a continuous engine's steps by stage, and counts the least work that each had to do."""

    def __init__(self, decoder: Any, head: torch.nn.Linear) -> None:
        self.seconds: Counter[str] = Counter()
        self._steps: list[tuple[bool, list[int]]] = []  # whether it was a prefill, and its rows' lengths
        self._decoder, self._head = decoder, head
        self._step, self._embed = decoder.step, decoder.embed_media
        decoder.step, decoder.embed_media = self._counted_step, self._timed_embed

    def add_step(self, seconds: float) -> None:
        """`seconds` are the engine's whole step, scheduling included."""
        self.seconds["prefill" if self._steps[-1][0] else "decode"] += seconds

    @property
    def decode_bytes(self) -> int:
        """Each step reads the matrices and each layer's visible keys and values, and rewrites recurrent state."""
        stack, size = self._decoder.stack, self._head.weight.itemsize
        matrices = size * (self._head.weight.numel() + _matrix_size(stack.backbone))
        # Layers that share another's keys read them again.
        by_window = {kv.window: kv for kv in stack.kv_layers}
        attentions = [layer.self_attn for layer in stack.backbone.layers if hasattr(layer, "self_attn")]
        a_token: Counter[int | None] = Counter()
        for kv in (by_window[getattr(attention, "sliding_window", None)] for attention in attentions):
            a_token[kv.window] += 2 * kv.heads * kv.head_size * size
        steps = [lengths for is_prefill, lengths in self._steps if not is_prefill]
        rows = [length for lengths in steps for length in lengths]
        cache = sum(count * min(length, window or length) for window, count in a_token.items() for length in rows)
        return int(len(steps) * matrices + cache + 2 * len(rows) * self._decoder.spec.slot_bytes)

    @property
    def prefill_operations(self) -> int:
        """In the matrices of the layers that every prompt token goes through. Attention is not counted."""
        backbone = self._decoder.stack.backbone
        whole_layers = backbone.layers[: -1 - getattr(backbone.config, "num_kv_shared_layers", 0)]
        return 2 * _matrix_size(whole_layers) * sum(sum(lengths) for is_prefill, lengths in self._steps if is_prefill)

    def _counted_step(self, spans: Sequence[Span], *arguments: Any) -> Any:
        self._steps.append(
            (spans[0].is_prompt, [len(span.tokens) + span.start * (not spans[0].is_prompt) for span in spans])
        )
        return self._step(spans, *arguments)

    def _timed_embed(self, requests: Sequence[Prepared]) -> Any:
        media, seconds = timed(lambda: self._embed(requests))
        self.seconds["vision"] += seconds
        self.seconds["prefill"] -= seconds
        return media


def _matrix_size(module: torch.nn.Module) -> int:
    return sum(part.weight.numel() for part in module.modules() if isinstance(part, torch.nn.Linear))


def answer(engine: Engine, requests: list[Prepared], after_step: Callable[[float], None] = lambda _: None) -> None:
    engine.add(requests)
    lengths = {}
    while engine.busy:
        completions, seconds = timed(engine.step)
        after_step(seconds)
        for completion in completions:
            if completion.failure:
                raise SystemExit(f"a row failed: {completion.failure.cause}")
            lengths[completion.key] = len(completion.tokens)
    if lengths != {request.key: request.max_new_tokens for request in requests}:
        raise SystemExit("the engine did not give each row its set length")


def warm_engine(name: str, loaded: LoadedModel, requests: list[Prepared], batch_size: int, drafter: Any = None) -> Any:
    def emit(event: str, level: str = "info", **fields: Any) -> None:
        if level != "info":
            print(f"  {level}: {event} {fields}")

    limits = Limits(batch_size, batch_size * TOKENS_A_ROW, PADDING_RATIO, loaded.context_length)
    built = build_engine(loaded, Wishes(name, batch_size, limits, drafter=drafter), requests[:3], emit)
    print(f"  {built.facts}")
    # Every prompt once, so that no kernel is compiled or tuned for a new shape while the clock runs.
    answer(built.engine, [replace(request, max_new_tokens=2) for request in requests])
    return built.engine


def compare(workload: Workload, device: torch.device, rows: int, batch_size: int, longest: int, tiny: bool) -> None:
    dtype, rng, config = choose_dtype("auto", device), random.Random(0), workload.config(tiny)
    bandwidth, arithmetic = measure_ceilings(device, dtype, tiny)
    loaded = random_model(workload.model_class, config, device, dtype)
    requests = []
    for key in range(rows):
        request = workload.request(config, key, rng.randint(longest // 8, longest), rng)
        media = {name: staged(pixels_as(tensor, dtype), device) for name, tensor in request.media.items()}
        requests.append(replace(request, media=media))
    tokens, prompts = sum(row.max_new_tokens for row in requests), sum(row.length for row in requests)
    print(f"{workload.title}{', shrunk' if tiny else ''}: {prompts} tokens in, {tokens} out")

    engine = warm_engine("padded", loaded, requests, batch_size)
    padded = timed(lambda: answer(engine, requests))[1]
    del engine
    recover(device)
    engine = warm_engine("continuous", loaded, requests, batch_size)
    meter = Meter(engine.decoder, loaded.model.lm_head)
    continuous = timed(lambda: answer(engine, requests, meter.add_step))[1]

    stages = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in sorted(meter.seconds.items()))
    ratio, share = padded / continuous, meter.decode_bytes / meter.seconds["decode"] / bandwidth
    prefill_share = meter.prefill_operations / meter.seconds["prefill"] / arithmetic
    print(f"  padded      {tokens / padded:8.0f} tokens/s")
    print(f"  continuous  {tokens / continuous:8.0f} tokens/s ({stages})")
    print(f"  ratio       {ratio:8.2f} (target {TARGET_RATIO} at batch 64)")
    print(f"  decode      {share:8.1%} of {bandwidth / 1e9:.0f} GB/s (target {TARGET_BANDWIDTH_SHARE:.0%})")
    print(f"  prefill     {prefill_share:8.1%} of {arithmetic / 1e12:.3g} TFLOP/s")
    if workload.assistant:
        del engine, meter
        recover(device)
        time_drafting(
            loaded,
            random_model(workload.model_class, workload.assistant(tiny), device, dtype).model,
            requests,
            batch_size,
        )


def time_drafting(loaded: LoadedModel, assistant: Any, requests: list[Prepared], batch_size: int) -> None:
    """Random weights accept nothing, so this gives MTP's cost a step, and the acceptance at which it pays."""
    engine = warm_engine("continuous", loaded, requests[:batch_size], batch_size, assistant)
    decoder, scheduler, depth = engine.decoder, engine.scheduler, DEFAULT_TOKENS
    engine.add([replace(request, max_new_tokens=4 * depth) for request in requests[:batch_size]])
    while engine.has_waiting:
        engine.step()
    for row in scheduler.grow():
        scheduler.offer(row, [1] * depth)

    def milliseconds(work: Callable[..., Any], *arguments: Any) -> float:
        return 1000 * min(timed(lambda: work(*arguments))[1] for _ in range(5))

    def greedy(logits: torch.Tensor) -> list[int]:
        return logits.argmax(-1).tolist()

    for count in sorted({1, min(8, batch_size), batch_size}):
        spans = [scheduler.span(row) for row in scheduler.running][:count]
        plain = milliseconds(decoder.step, [span._replace(tokens=span.tokens[:1]) for span in spans], greedy)
        drafting, checking = milliseconds(decoder.draft, spans, depth), milliseconds(decoder.step, spans, greedy)
        print(
            f"  MTP, {len(spans):3} rows: {drafting:.2f} ms to draft {depth} and {checking:.2f} ms to check, against "
            f"{plain:.2f} ms; pays above {(drafting + checking) / plain - 1:.2f} accepted"
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", type=click.Choice(list(WORKLOADS)))
@click.option("--rows", type=click.IntRange(1), default=320)
@click.option("--batch-size", type=click.IntRange(1), default=64)
@click.option("--longest", type=click.IntRange(16), default=256, help="Outputs are from an eighth of this up to it.")
@click.option("--tiny", is_flag=True, help="Shrink the models, to try this script on a CPU.")
def main(only: str | None, rows: int, batch_size: int, longest: int, tiny: bool) -> None:
    (device,) = choose_devices("auto")
    if device.type != "cuda" and not tiny:
        raise click.UsageError("there is no CUDA GPU; --tiny runs without one")
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, batch size {batch_size}")
    for name in [only] if only else WORKLOADS:
        compare(WORKLOADS[name], device, rows, batch_size, longest, tiny)
        recover(device)


if __name__ == "__main__":
    main()
