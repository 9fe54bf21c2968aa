"""Puts a simulated H200 under the worker process of a real `shardgen run`.

The device is a clock. Each launch moves it on by its roofline time, and the host waits only where it would wait for a
GPU. All of the host's code is the real one, but for two things that take a set time: launching, and preparing pictures.
"""

import json
import pickle
import threading
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fake_cuda import BLOCKING_COPY
from roofline import MEMORY_BYTES, Pass, roofline_seconds

from shardgen.engine import build, continuous, sampling
from shardgen.engine.forecast import CUDA_CONTEXT_BYTES
from shardgen.kernels.batch import TILE, Packer
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.kernels.portable import Kernels
from shardgen.models import families, loading, paged, vision
from shardgen.models.blocks import Backend
from shardgen.records import Prepared
from shardgen.runner import feed, inference, startup

# Assumed: the host's time for one launch outside a graph, by whether it is Triton's.
LAUNCH_SECONDS = {False: 8e-6, True: 25e-6}
CORES = 16
MEASURED_ROWS = 8
_ONE = torch.zeros(1)


def spin(seconds: float) -> None:
    """Holds the interpreter's lock, and gives it up once, as a call into torch does."""
    until = time.perf_counter() + seconds
    _ONE.add_(0)
    while time.perf_counter() < until:
        pass


class Device:
    def __init__(self) -> None:
        self.free_at = 0.0  # when all that was launched will be done
        self.busy_s = self.waited_s = 0.0

    def run(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        self.busy_s += seconds

    def launch(self, costs: Pass, *sizes: int, more_s: float = 0) -> None:
        """`more_s` is spread over the launches."""
        seconds = costs.seconds(*sizes) + more_s / len(costs.names)
        for name, is_triton, own in zip(costs.names, costs.is_triton, seconds.tolist(), strict=True):
            if name == BLOCKING_COPY:
                self.wait(self.free_at)
            spin(LAUNCH_SECONDS[is_triton])
            self.run(own)

    def wait(self, until: float) -> None:
        if (seconds := until - time.perf_counter()) > 0:
            self.waited_s += seconds
            time.sleep(seconds)


def cache_seconds(decoder: Any, batch: Any) -> float:
    """Attention and recurrent state, which depend on the rows' lengths."""
    prompts, decodes = batch.parts or ((batch, None) if batch.prompt_lengths else (None, batch))
    heads, seconds = decoder.stack.backbone.config.num_attention_heads, 0.0
    for window in decoder.spec.windows:
        layers = [kv for kv in decoder.stack.kv_layers if kv.window == window]
        token_bytes = len(layers) * layers[0].page_bytes(torch.bfloat16) / PAGE_SIZE
        pair_operations = len(layers) * 4 * heads * layers[0].head_size
        if decodes:
            seen = np.minimum(decodes.newest.numpy() + 1.0, window or np.inf).sum()
            saved = 0 if window else PAGE_SIZE * decodes.shared.numpy().sum() * (1 - 1 / TILE)
            seconds += roofline_seconds((seen - saved) * token_bytes, seen * pair_operations)
        if prompts:
            new, past = np.array(prompts.prompt_lengths), np.array(prompts.past_lengths)
            pairs = (new * np.minimum(past + new / 2, window or np.inf)).sum()
            seconds += roofline_seconds(np.minimum(past, window or np.inf).sum() * token_bytes, pairs * pair_operations)
    return float(seconds + roofline_seconds(2 * decoder.spec.slot_bytes * len(decodes.slots) if decodes else 0, 0))


def simulate_model(device: Device, passes: dict[str, Pass], steps: list[dict[str, Any]]) -> None:
    cpu, models = torch.device("cpu"), []

    def load_model(name: Any, *_: Any) -> Any:
        models.append(loading.load_outline(name, torch.bfloat16))
        return models[0]

    def measure_budget(loaded: Any, decoder: Any, wishes: Any, rows: int, _: Any) -> tuple[int, int]:
        """`shardgen plan`'s estimate, where a real run measures."""
        budget = wishes.limits.max_padded_tokens
        return budget, budget * loaded.prefill_bytes_a_token + 4 * rows * loaded.vocabulary_size

    def build_decoder(model: Any, assistant: Any) -> Any:
        decoder = families.build_decoder(model, Backend(Kernels(), pack=False))
        tower, hidden_size = model.config.vision_config, model.config.text_config.hidden_size
        layers = getattr(tower, "depth", None) or tower.num_hidden_layers
        merged = getattr(tower, "spatial_merge_size", None) or tower.pooling_kernel_size

        def hidden(batch: Any) -> torch.Tensor:
            prompts, more_s = len(batch.prompt_lengths), cache_seconds(decoder, batch)
            if prompts:
                sizes = len(batch.slots) - prompts, prompts, sum(batch.prompt_lengths)
                device.launch(passes["mixed"], *sizes, more_s=more_s)
            else:  # a graph
                spin(LAUNCH_SECONDS[True])
                device.run(passes["decode"].seconds(len(batch.slots)).sum() + more_s)
            steps[-1].update(prompts=prompts, tokens=len(batch.tokens))
            return torch.empty(len(batch.queries), 0)

        def logits(hidden: torch.Tensor) -> torch.Tensor:
            device.launch(passes["head"], len(hidden))
            return hidden

        def embed(requests: list[Prepared]) -> Any:
            pieces = [piece for request in requests for piece in decoder.vision.pieces(request.media)]
            attention = sum(4 * layers * tower.hidden_size * piece.patches**2 for piece in pieces)
            device.launch(passes["vision"], sum(own.patches for own in pieces), more_s=roofline_seconds(0, attention))
            counts = [request.tokens.count(model.config.image_token_id) for request in requests]
            return [
                decoder.vision.complete(own, vision._placed(own, [(pieces[0].token, torch.empty(count, 0))]))
                for own, count in zip(requests, counts, strict=True)
            ]

        del hidden_size, merged
        decoder.stack.hidden, decoder.stack.logits, decoder.vision.embed = hidden, logits, embed
        decoder.vision.encoded.most_bytes = vision.ENCODED_BYTES["cuda"]
        for kv in decoder.stack.kv_layers:
            kv.copy_pages = lambda *_: None
        return decoder

    def choose(answers: Any, drafts: Any, logits: torch.Tensor) -> list[int]:
        vocabulary = models[0].vocabulary_size
        if answers[0].rules.sampling.temperature:
            device.run(roofline_seconds(14 * 4 * vocabulary * len(logits), 0))
            device.wait(device.free_at)  # top-p's
            places = [(own.seed, len(own.tokens)) for own in answers]
            sampling._gumbel(places, sampling.BLOCK + -(-vocabulary // sampling.BLOCK))
        device.wait(device.free_at)
        return rng.integers(0, 94, len(logits)).tolist()

    rng = np.random.default_rng(0)
    loading.load_model, build.build_decoder, build._measure_budget = load_model, build_decoder, measure_budget
    build.choose, build.check_decoder = choose, lambda *_: 0.0
    build.is_on_gpu = inference.is_on_gpu = lambda loaded: True
    build.free_memory = lambda _: (
        MEMORY_BYTES - CUDA_CONTEXT_BYTES - sum(weight.nbytes for weight in models[0].model.parameters())
    )
    build._capture_graphs = lambda loaded, decoder, *_: decoder.capture_graphs(lambda work: work)
    paged.Packer, paged.on_device = lambda pools, slots, _: Packer(pools, slots, cpu), lambda _: torch.no_grad()
    startup.compile_ahead = lambda: None
    inference.free_host_memory = lambda: 96 << 30

    class Graphs(paged.DecodeGraphs):
        def __init__(self, forward: Any, packer: Any, *rest: Any) -> None:
            pack = packer.pack
            packer.pack = lambda *arguments: setattr(self, "batch", pack(*arguments)) or self.batch
            super().__init__(lambda _: forward(self.batch), packer, *rest)

    paged.DecodeGraphs = Graphs


def scale_preparation() -> None:
    """The first pictures are really prepared, one at a time. Each later one takes as long, on a core of its own."""
    prepare, lock, numbers = inference.Inference._prepare, threading.Lock(), count()
    measured: list[tuple[float, Prepared]] = []

    def scaled(self: Any, key: int, request: Any) -> Any:
        if request.image is None:
            return prepare(self, key, request)
        with lock:
            if len(measured) < MEASURED_ROWS:
                started, prepared = time.thread_time(), prepare(self, key, request)
                measured.append((time.thread_time() - started, prepared))
                return prepared
        time.sleep(float(np.median([seconds for seconds, _ in measured])))
        prepared, digest = measured[0][1], np.random.default_rng(next(numbers)).bytes(16)
        return replace(prepared, key=key, marks=[mark._replace(digest=digest) for mark in prepared.marks])

    inference.Inference._prepare, feed.usable_cores = scaled, lambda: CORES


def install(costs: str, record: str) -> None:
    """Writes a line of JSON to `record` for each of the engine's steps."""
    device, steps = Device(), [{}]
    passes = {name: Pass(*fields) for name, fields in pickle.loads(Path(costs).read_bytes()).items()}
    simulate_model(device, passes, steps)
    scale_preparation()
    step, answer = continuous.ContinuousEngine.step, inference.Inference.answer

    def recorded_step(engine: Any) -> Any:
        steps.append({"started": time.perf_counter(), "waited_s": device.waited_s})
        finished = step(engine)
        steps[-1].update(rows=len(engine.scheduler.running), finished=len(finished))
        steps[-1].update(busy_s=device.busy_s, free_at=device.free_at)
        return finished

    def recorded_answer(*arguments: Any) -> None:
        steps.clear()  # of the warm-up
        answer(*arguments)
        Path(record).write_text(json.dumps(steps))

    continuous.ContinuousEngine.step, inference.Inference.answer = recorded_step, recorded_answer
