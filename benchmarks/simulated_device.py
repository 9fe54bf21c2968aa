"""Puts a simulated H200 under the worker process of a real `shardgen run`.

The device is a clock. Each launch moves it on by its roofline time, and the host waits only where it would wait for a
GPU. All of the host's code is the real one, but for two things that take a set time: launching, and preparing pictures.
"""

import json
import os
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from roofline import MEMORY_BYTES, Pass, roofline_seconds

from shardgen.engine import build, continuous
from shardgen.engine.forecast import CUDA_CONTEXT_BYTES, estimate_peak
from shardgen.job import startup
from shardgen.kernels.batch import TILE, Batch
from shardgen.kernels.device import on_device
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.kernels.packer import Packer
from shardgen.kernels.portable import Kernels
from shardgen.kernels.step import CacheUpdate
from shardgen.llm import config, llm, media_processes, prefetch
from shardgen.llm.session import Session
from shardgen.models import families, loading, paged
from shardgen.models.backend import Backend
from shardgen.models.vision.base import ENCODED_BYTES, PATCHES_AT_ONCE, VisionInput
from shardgen.prepare.preparer import Preparer

# Assumed: the host's time for one launch outside a graph, by whether it is Triton's.
LAUNCH_SECONDS = {False: 8e-6, True: 25e-6}
# How often the sampling kernel reads the logits: for their best, their sum, nine rounds of top-p, and the draw.
SAMPLING_PASSES = 12
CORES, HOST_MEMORY_BYTES = 16, 96 << 30
MEASURED_ROWS = 3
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
        for is_triton, device_s in zip(costs.is_triton, seconds.tolist(), strict=True):
            spin(LAUNCH_SECONDS[is_triton])
            self.run(device_s)

    def wait(self, until: float) -> None:
        if (seconds := until - time.perf_counter()) > 0:
            self.waited_s += seconds  # not what it then takes to wake and get the interpreter's lock
            time.sleep(seconds)


def cache_seconds(decoder: Any, batch: Batch) -> float:
    """Attention and recurrent state, which depend on the rows' lengths."""
    prompts, decodes = batch.prompts, batch.decodes
    heads, seconds = decoder.text_model.backbone.config.num_attention_heads, 0.0
    for window in decoder.spec.windows:
        layers = [kv for kv in decoder.text_model.kv_layers if kv.window == window]
        token_bytes = len(layers) * layers[0].page_bytes(torch.bfloat16) / PAGE_SIZE
        pair_operations = len(layers) * 4 * heads * layers[0].head_size
        if decodes:
            seen = np.minimum(decodes.places.numpy() + 1.0, window or np.inf).sum()
            saved = 0 if window else PAGE_SIZE * decodes.shared.numpy().sum() * (1 - 1 / TILE)
            seconds += roofline_seconds((seen - saved) * token_bytes, seen * pair_operations)
        if prompts:
            new, past = np.array(prompts.lengths), np.array(prompts.past_lengths)
            pairs = (new * np.minimum(past + new / 2, window or np.inf)).sum()
            seconds += roofline_seconds(np.minimum(past, window or np.inf).sum() * token_bytes, pairs * pair_operations)
    return float(seconds + roofline_seconds(decoder.spec.slot_traffic * len(decodes.slots) if decodes else 0, 0))


class SimulatedKernels(Kernels):
    """The logits have no columns, and the tokens are random letters."""

    def __init__(self, device: Device, greedy: Pass, vocabulary: int) -> None:
        super().__init__()
        self._device, self._greedy, self._vocabulary, self._rng = device, greedy, vocabulary, np.random.default_rng(0)
        self.names["delta_prefill"] = "simulated"

    def greedy(self, logits: torch.Tensor) -> torch.Tensor:
        self._device.launch(self._greedy, len(logits))
        return torch.from_numpy(self._rng.integers(64, 90, len(logits), np.int32))

    def sample(self, logits: torch.Tensor, filters: Any, places: Any) -> torch.Tensor:
        spin(3 * LAUNCH_SECONDS[False] + LAUNCH_SECONDS[True])
        self._device.run(roofline_seconds(SAMPLING_PASSES * 2 * self._vocabulary * len(logits), 0))
        return torch.from_numpy(self._rng.integers(64, 90, len(logits), np.int32))


def simulated_decoder(model: Any, device: Device, passes: dict[str, Pass], steps: list[dict[str, Any]]) -> Any:
    """The real decoder and packer, with a charge to the device in place of each pass."""
    kernels = SimulatedKernels(device, passes["greedy"], len(model.lm_head.weight))
    decoder, tower = families.build_decoder(model, Backend(kernels, pack=False)), model.config.vision_config

    def hidden(batch: Batch) -> torch.Tensor:
        rows, more_s = len(batch.decodes.slots) if batch.decodes else 0, cache_seconds(decoder, batch)
        if batch.prompts:
            device.launch(passes["mixed"], rows, len(batch.prompts.lengths), sum(batch.prompts.lengths), more_s=more_s)
        else:  # a graph
            spin(LAUNCH_SECONDS[True])
            device.run(passes["decode"].seconds(rows).sum() + more_s)
        steps[-1].update(is_mixed=bool(batch.prompts), tokens=len(batch.tokens))
        return torch.empty(len(batch.newest.places), 0)

    def logits(hidden: torch.Tensor) -> torch.Tensor:
        device.launch(passes["head"], len(hidden))
        return hidden

    def encode(inputs: list[VisionInput]) -> list[torch.Tensor]:
        is_qwen = hasattr(tower, "depth")
        layers, side = (
            (tower.depth, tower.spatial_merge_size) if is_qwen else (tower.num_hidden_layers, tower.pooling_kernel_size)
        )
        patches = np.array([one.patches if is_qwen else int((one.layout[:, 0] >= 0).sum()) for one in inputs])
        attention = 4 * layers * tower.hidden_size * (patches**2).sum()
        device.launch(passes["vision"], int(patches.sum()), more_s=roofline_seconds(0, attention))
        return [torch.empty(count // side**2, 0) for count in patches]

    def update_cache(update: CacheUpdate) -> None:
        """A copy gathers and then scatters, which moves its bytes four times."""
        real_update(CacheUpdate(update.tables))
        spec, nbytes = decoder.spec, len(update.state_copies) * decoder.spec.slot_bytes
        nbytes += sum(len(copies) * spec.page_bytes[pool] for pool, copies in update.page_copies.items())
        for _ in range(4 * len(decoder.text_model.backbone.layers) * bool(nbytes)):
            spin(LAUNCH_SECONDS[False])
        device.run(roofline_seconds(4 * nbytes, 0))

    real_update, decoder._update_cache = decoder._update_cache, update_cache
    decoder.text_model.hidden, decoder.text_model.logits, decoder.vision.encode = hidden, logits, encode
    decoder.vision.budget, decoder.vision.encoded.max_bytes = PATCHES_AT_ONCE["cuda"], ENCODED_BYTES["cuda"]
    return decoder


def simulate_machine(device: Device, passes: dict[str, Pass], steps: list[dict[str, Any]]) -> None:
    """The weights and caches have only shapes. The peak of a step is `shardgen plan`'s estimate, and no canary runs."""
    models = []

    def load_model(name: Any, devices: Any, dtype: Any, quantize: bool, keep_fp8: bool) -> Any:
        models.append(loading.load_meta_model(name, torch.bfloat16, quantize))
        return models[0]

    def measure_budget(loaded: Any, decoder: Any, asked: Any, rows: int, _: Any) -> tuple[int, int]:
        return asked.limits.max_padded_tokens, estimate_peak(loaded, asked.limits.max_padded_tokens, rows)

    def download(tokens: torch.Tensor) -> Any:
        done = device.free_at
        return SimpleNamespace(
            is_ready=lambda: time.perf_counter() >= done, wait=lambda: device.wait(done) or tokens.tolist()
        )

    config.load_model, startup.compile_ahead = load_model, lambda dtype: None
    build.build_decoder = lambda model, backend, assistant: simulated_decoder(model, device, passes, steps)
    build._tuned_backend = lambda *_: None
    build._measure_budget = measure_budget
    build._capture_graphs = lambda decoder, *_: decoder.capture_graphs(lambda work: work)
    build.Canary = lambda *_: SimpleNamespace(check_operations=float, check_logits=float)
    build.is_on_gpu = llm.is_on_gpu = lambda loaded: True
    build.free_memory = lambda _: (
        MEMORY_BYTES - CUDA_CONTEXT_BYTES - sum(weight.nbytes for weight in models[0].model.parameters())
    )
    paged.Packer = lambda *sizes: Packer(*sizes[:4], torch.device("cpu"))
    paged.Download, paged.on_device = download, lambda _: on_device(torch.device("cpu"))
    llm.free_host_memory, prefetch.usable_cores = lambda: HOST_MEMORY_BYTES, lambda: CORES


def scale_preparation() -> None:
    """In a helper process, the first pictures are really prepared. Each later one takes as long, but asleep.

    So 16 helpers work as if each had a core. The pixels still travel to the worker, and are hashed there.
    """
    outcomes, measured = Preparer.outcomes, []

    def scaled(preparer: Preparer, *requests_and_row: Any) -> Any:
        if len(measured) < MEASURED_ROWS:
            started, prepared = time.thread_time(), outcomes(preparer, *requests_and_row)
            measured.append((time.thread_time() - started, prepared))
            return prepared
        time.sleep(float(np.median([seconds for seconds, _ in measured])))
        # Each picture must differ from all others, or it would be reused.
        measured[0][1][0].media["pixel_values"].view(-1)[:64] = torch.tensor([byte & 1 for byte in os.urandom(64)])
        return measured[0][1]

    Preparer.outcomes = scaled


def install(costs: str, record: str) -> None:
    """Writes the engine's steps to `record`, as JSON."""
    if media_processes.SERVER in sys.orig_argv:
        return scale_preparation()
    device, steps = Device(), [{}]
    passes = {name: Pass(*fields) for name, fields in pickle.loads(Path(costs).read_bytes()).items()}
    simulate_machine(device, passes, steps)
    step, open_session, close = continuous.ContinuousEngine.step, llm.LLM.open, Session.close

    def recorded_step(engine: Any) -> Any:
        steps.append({"started": time.perf_counter(), "waited_s": device.waited_s})
        finished = step(engine)
        steps[-1].update(rows=len(engine.scheduler.running), finished=len(finished))
        steps[-1].update(busy_s=device.busy_s, free_at=device.free_at)
        return finished

    def recorded_open(*arguments: Any) -> Any:
        steps.clear()  # of the warm-up
        return open_session(*arguments)

    def recorded_close(session: Session) -> None:
        Path(record).write_text(json.dumps(steps))
        close(session)

    continuous.ContinuousEngine.step, llm.LLM.open, Session.close = recorded_step, recorded_open, recorded_close
    return None
