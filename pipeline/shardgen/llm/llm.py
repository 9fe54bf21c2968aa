"""A loaded model with its engine, made ready for requests. It knows nothing of rows, asks, retries or defaults."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardgen.engine.build import build_engine, is_on_gpu
from shardgen.engine.output_processor import OutputProcessor
from shardgen.errors import JobError, UnfitMachineError, describe
from shardgen.kernels.autotune.choosing import Agree
from shardgen.kernels.device import reserved_gpu_memory
from shardgen.kernels.machine import free_host_memory
from shardgen.llm.clock import StepClock
from shardgen.llm.config import engine_config, load_drafter
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.media_processes import HelperConfig, MediaProcesses
from shardgen.llm.prefetch import MEMORY_SHARE, WindowSize
from shardgen.llm.preparation import Preparation
from shardgen.llm.session import Session
from shardgen.models.loading import LoadedModel
from shardgen.prepare.preparer import ModelInputs
from shardgen.prepare.warmup import warmup_requests
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.events import SAVINGS, Emit
from shardgen.types.params import RequestParams
from shardgen.types.prepared import PreparedRequest

# A window holds this many batches of prepared requests. More give tighter groups, and cost memory.
WINDOW_BATCHES = 8
MIN_WINDOW_ROWS = 256
MAX_WINDOW_BYTES = {"cpu": 256 << 20, "cuda": 4 << 30}
DEQUANTIZED = (
    "the weights are rounded to FP8 but not kept in it, which takes an Ada or Hopper GPU, a 16-bit dtype, and with an "
    "adapter --quantize fp8"
)


@dataclass(frozen=True)
class RuntimeHooks:
    """What a job adds to plain generation. A `Generator` uses the defaults."""

    stores: Stores = field(default_factory=Stores)
    in_flight: InFlightRows = field(default_factory=InFlightRows)
    workers_per_machine: int = 1
    may_use_processes: bool = False  # whether helper processes may prepare media
    agree_on_kernels: Agree | None = None


class LLM:
    """A `Worker` or a `Generator` has one, and opens a `Session` on it for each stream of requests."""

    def __init__(
        self,
        loaded: LoadedModel,
        settings: GeneratorSettings,
        expected: Collection[RequestParams],
        emit: Emit,
        hooks: RuntimeHooks,
    ) -> None:
        """`expected` are most requests' settings. They are checked now, and memory is measured for them."""
        self.loaded, self.hooks, self.clock = loaded, hooks, StepClock()
        self._settings, self._emit, self._warming_up = settings, emit, False
        self.preparation = Preparation(loaded, settings, hooks.stores)
        self.output_processor = OutputProcessor(loaded.tokenizer, loaded.end_tokens)
        samplings = list(map(self.preparation.sampling, expected))
        is_dequantized = loaded.dequantized and (is_on_gpu(loaded) or settings.quantize)  # a CPU has no other way
        if is_dequantized and settings.require_fast_kernels:
            raise UnfitMachineError(f"the fast kernels are required, but {DEQUANTIZED}")
        if is_dequantized:
            emit("slow_kernels", level="warning", kernel="linear_fp8", message=DEQUANTIZED)
        self._session: Session | None = None

        usual, on_gpu = next(iter(expected)), is_on_gpu(loaded)
        samples = warmup_requests(self.preparation.preparer, usual)
        self.processes: MediaProcesses | None = None  # none on a CPU, where the model needs every core
        if on_gpu and hooks.may_use_processes and self.takes_media:
            model = replace(ModelInputs.of(loaded), device=torch.device("cpu"))
            helper = HelperConfig(model, settings, usual, hooks.stores.retry_seconds)
            with self._falling_back_to_threads():
                self.processes = MediaProcesses(helper, loaded.model.device.type == "cuda", emit, hooks.in_flight)
        config = replace(
            engine_config(settings, loaded),
            samplings=samplings,
            drafter=load_drafter(settings, loaded, hooks.stores),
            workers_per_device=1 if on_gpu else hooks.workers_per_machine,
            agree_on_kernels=hooks.agree_on_kernels,
        )
        self.built = build_engine(loaded, config, samples, self._emit_unless_warming_up)
        if is_dequantized:
            self.built.slow_paths.append("linear_fp8")
        self._engine = self.built.engine
        share = int(free_host_memory() * MEMORY_SHARE / hooks.workers_per_machine)
        window_bytes = min(MAX_WINDOW_BYTES["cuda" if on_gpu else "cpu"], share)
        self.window = WindowSize(window_rows(self.built.limits.batch_size), window_bytes, share)
        # On a CPU the vision encoder has nothing to compile, and one picture can take many seconds.
        with closing(self._engine):
            self._warm_up([replace(sample, params=samplings[0]) for sample in (samples if on_gpu else samples[:1])])
        if self.processes:
            with self._falling_back_to_threads():
                self.processes.wait_until_ready()

    @property
    def generated_tokens(self) -> int:
        return self._engine.counts["generated_tokens"]

    @property
    def takes_media(self) -> bool:
        return self.preparation.preparer.takes_media

    @property
    def is_waiting_for_downloads(self) -> bool:
        """That is no stall, as each download has a deadline."""
        return not self.clock.is_running and self._session is not None and self._session.prefetcher.is_fetching

    @property
    def has_slow_paths(self) -> bool:
        return bool(self.built.slow_paths)

    @property
    def savings(self) -> dict[str, int]:
        return {name: max(0, self._engine.counts[name]) for name in SAVINGS}

    @property
    def gpu_memory_bytes(self) -> int | None:
        return reserved_gpu_memory(self.loaded.model.device)

    def open(self, drafts: bool = True) -> Session:
        """Only one can be open at a time."""
        self.preparation.preparer.visuals.decoded.clear()  # a file may have changed since the last one
        self._engine.drafts, self._session = drafts, Session(self)
        return self._session

    @contextmanager
    def _falling_back_to_threads(self) -> Iterator[None]:
        """A processor with remote code may not load in another process."""
        try:
            yield
        except Exception as error:
            self.processes = None
            message = f"media is prepared in threads, which slow the model down: {describe(error)}"
            if self._settings.require_fast_kernels:
                raise UnfitMachineError(f"the fast kernels are required, but {message}") from error
            self._emit("preparing_in_threads", level="warning", message=message)

    def _warm_up(self, samples: list[PreparedRequest]) -> None:
        """Pays first-use costs before timing starts."""
        self._warming_up = True
        for request in samples:
            self._engine.add([request])
            while self._engine.busy:
                for completion in self._engine.step():
                    if completion.failure and completion.failure.status == "error":
                        raise JobError(f"the model fails on a trial request: {completion.failure.message}")
        self._warming_up = False
        self._engine.counts.clear()

    def _emit_unless_warming_up(self, event: str, level: str = "info", **details: Any) -> None:
        if not self._warming_up:
            self._emit(event, level, **details)


def window_rows(batch_size: int) -> int:
    return max(MIN_WINDOW_ROWS, WINDOW_BATCHES * batch_size)
