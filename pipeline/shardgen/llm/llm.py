"""A loaded model at work: an iterator of requests in, an iterator of results out."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from shardgen.answers import combined
from shardgen.engine.build import build_engine, is_on_gpu
from shardgen.engine.output_processor import OutputProcessor
from shardgen.errors import InvalidRowError, JobError, UnfitMachineError, describe
from shardgen.kernels.autotune.choosing import Agree
from shardgen.kernels.device import reserved_gpu_memory
from shardgen.kernels.machine import free_host_memory
from shardgen.llm.branches import Branches
from shardgen.llm.config import engine_config, load_drafter
from shardgen.llm.duplicates import Duplicates, digest_of
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.media_processes import HelperConfig, MediaProcesses
from shardgen.llm.prefetch import Prefetcher, Stages, may_have_media
from shardgen.llm.remarks import warn_of_settings
from shardgen.llm.sampling import Sampling, Samplings
from shardgen.models.loading import LoadedModel
from shardgen.prepare.media import RowMedia
from shardgen.prepare.preparer import ModelInputs, Preparer
from shardgen.prepare.warmup import warmup_requests
from shardgen.records import (
    SAVINGS,
    Completion,
    Emit,
    FileRead,
    Item,
    Prepared,
    PreparedAsks,
    PreparedRequest,
    Request,
    RowResult,
    row_and_answer,
)
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores

# A window holds this many batches of prepared requests. More give tighter groups, and cost memory.
WINDOW_BATCHES = 8
MIN_WINDOW_ROWS = 256
# Duplicates of running requests take no room in the engine, but their input columns wait in memory.
DUPLICATE_WINDOWS = 16
MEMORY_SHARE = 1 / 16  # of the host's, for a window, and again for decoding media
MAX_WINDOW_BYTES = {"cpu": 256 << 20, "cuda": 4 << 30}
IDLE_WAIT_S = 0.05
DEQUANTIZED = (
    "the weights are rounded to FP8 but not kept in it, which takes an Ada or Hopper GPU, a 16-bit dtype, and with an "
    "adapter --quantize fp8"
)


@dataclass(frozen=True)
class RuntimeHooks:
    """What a job adds to plain generation. A `Generator` uses the defaults."""

    stores: Stores = field(default_factory=Stores)
    in_flight: InFlightRows = field(default_factory=InFlightRows)
    check_cancelled: Callable[[], None] = lambda: None  # raises to end `generate`
    retry_limit: int = 0  # replaces max_new_tokens, as far as a row's context has room
    workers_per_machine: int = 1
    early_answers: bool = False  # on a CPU, run a small batch first so that a result appears soon
    may_use_processes: bool = False  # whether helper processes may prepare media
    requests_sample: bool = False  # whether some requests have a temperature of their own
    agree_on_kernels: Agree | None = None


class RequestOutput(NamedTuple):
    key: int
    result: RowResult
    finished: bool = True


class LLM:
    """Prepares requests, runs them through an engine and decodes the answers. A `Worker` or a `Generator` has one."""

    def __init__(self, loaded: LoadedModel, settings: GeneratorSettings, emit: Emit, hooks: RuntimeHooks) -> None:
        self.loaded, self._settings, self._hooks, self._emit = loaded, settings, hooks, emit
        self._clock: tuple[float, float | None] = 0, None  # seconds spent in steps, and when this one began
        self.steps, self._warming_up = 0, False
        self._preparer = Preparer(loaded, settings, hooks.stores, hooks.retry_limit)
        self._samplings = Samplings(settings, loaded, self._preparer)
        warn_of_settings(settings, self._preparer.has_chat_template, emit, hooks.requests_sample)
        is_dequantized = loaded.dequantized and (is_on_gpu(loaded) or settings.quantize)  # a CPU has no other way
        if is_dequantized and settings.require_fast_kernels:
            raise UnfitMachineError(f"the fast kernels are required, but {DEQUANTIZED}")
        if is_dequantized:
            emit("slow_kernels", level="warning", kernel="linear_fp8", message=DEQUANTIZED)
        self._prefetcher: Prefetcher | None = None

        samples, on_gpu = warmup_requests(loaded, settings, hooks.stores), is_on_gpu(loaded)
        self._processes: MediaProcesses | None = None  # none on a CPU, where the model needs every core
        if on_gpu and hooks.may_use_processes and loaded.processor is not loaded.tokenizer:
            model = replace(ModelInputs.of(loaded), device=torch.device("cpu"))
            helper = HelperConfig(model, settings, hooks.retry_limit, hooks.stores.retry_seconds)
            with self._falling_back_to_threads():
                self._processes = MediaProcesses(helper, loaded.model.device.type == "cuda", emit, hooks.in_flight)
        config = replace(
            engine_config(settings, loaded),
            params=self._samplings.default.params,
            drafter=load_drafter(settings, loaded, hooks.stores),
            workers_per_device=1 if on_gpu else hooks.workers_per_machine,
            early_answers=hooks.early_answers,
            agree_on_kernels=hooks.agree_on_kernels,
        )
        self.built = build_engine(loaded, config, samples, self._emit_unless_warming_up)
        self.built.slow_paths.extend(["linear_fp8"] * bool(is_dequantized))
        self._engine = self.built.engine
        self._decode_bytes = share = int(free_host_memory() * MEMORY_SHARE / hooks.workers_per_machine)
        self._window = (
            window_rows(self.built.limits.batch_size),
            min(MAX_WINDOW_BYTES["cuda" if on_gpu else "cpu"], share),
        )
        # On a CPU the vision encoder has nothing to compile, and one picture can take many seconds.
        with closing(self._engine):
            self._warm_up(samples if on_gpu else samples[:1])
        self._engine.on_launch = hooks.in_flight.set_running  # not before: warm-up requests are not rows
        if self._processes:
            with self._falling_back_to_threads():
                self._processes.wait_until_ready()

    @property
    def generated_tokens(self) -> int:
        return self._engine.counts["generated_tokens"]

    @property
    def busy_s(self) -> float:
        """Seconds spent in steps. The rest of the time, the engine waited for rows."""
        before, since = self._clock
        return before + (0 if since is None else time.perf_counter() - since)

    @property
    def is_waiting_for_downloads(self) -> bool:
        """That is no stall, as each download has a deadline."""
        return self._clock[1] is None and self._prefetcher is not None and self._prefetcher.is_fetching

    @property
    def savings(self) -> dict[str, int]:
        return {name: max(0, self._engine.counts[name]) for name in SAVINGS}

    @property
    def gpu_memory_bytes(self) -> int | None:
        return reserved_gpu_memory(self.loaded.model.device)

    def update_settings(self, settings: GeneratorSettings) -> None:
        """Changes how to prompt and sample, between two calls of `generate`."""
        preparer = self._preparer.with_settings(settings)
        self._samplings, self._preparer = Samplings(settings, self.loaded, preparer), preparer
        self._engine.params = self._samplings.default.params

    def generate(
        self, items: Iterable[Item], stream: bool = False, is_abandoned: Callable[[], bool] = bool
    ) -> Generator[RequestOutput, None, None]:
        """Yields each item's result as it finishes, and with `stream` also its text so far after each step.

        `items` is read on another thread. Close the iterator if you stop early.
        """
        engine, duplicates = self._engine, Duplicates(self._engine.counts, self._engine.params)
        self._answers: dict[int, dict[str, RowResult | None]] = {}  # by row: those that it is waiting for, or has
        self._processors: dict[int, OutputProcessor] = {}  # by key, for requests with a `Sampling` of their own
        self._reads: dict[int, Sequence[FileRead]] = {}  # by key
        branches, self._names = Branches(engine.params, self._window[0]), list(self._samplings.asks)
        self._preparer.visuals.decoded.clear()  # a file may have changed since the last call
        stages = Stages(self._prepare, self._preparer.links_of, self._settings, self._hooks.stores, self._decode_bytes)
        self._prefetcher = prefetcher = Prefetcher(items, stages, *self._window)
        with closing(prefetcher), closing(engine):
            ended, error, max_duplicates = False, None, 1
            while not ended or engine.busy or branches.waiting:
                self._hooks.check_cancelled()
                if is_abandoned():
                    raise JobError("nobody is waiting for the answer")
                wants_window = (
                    not (ended or engine.has_waiting or branches.waiting) and duplicates.waiting < max_duplicates
                )
                if wants_window and (window := prefetcher.take(timeout=0 if engine.busy else IDLE_WAIT_S)):
                    ended, error = window.last, window.error
                    max_duplicates = max(1, DUPLICATE_WINDOWS * len(window.requests))
                    branches.waiting += duplicates.filter(window.requests)
                    window.requests.clear()  # the engine lets go of each row's pixels as soon as it can
                    yield from self._whole_rows([*window.refused, *map(self._output, duplicates.take_answered())])
                if branches.waiting and not engine.has_waiting:
                    engine.add(branches.take())
                if engine.busy:
                    self._clock = self._clock[0], time.perf_counter()
                    completions = branches.joined(engine.step())
                    self.steps += 1
                    self._hooks.in_flight.set_running([])
                    yield from self._whole_rows(map(self._output, duplicates.with_duplicates(completions)))
                    for output in engine.running_outputs() if stream else ():
                        yield RequestOutput(
                            output.key, self._samplings.default.output_processor.partial(output.completion()), False
                        )
                    self._clock = self.busy_s, None
            if error:
                raise error

    def _output(self, completion: Completion) -> tuple[int, RowResult]:
        process = self._processors.pop(completion.key, self._samplings.default.output_processor)
        # A row's schema can make the check of its answer hang, which the watchdog must see.
        self._hooks.in_flight.set_running([completion.key])
        result = process(completion)
        self._hooks.in_flight.set_running([])
        reads = self._reads.pop(completion.key, None)
        return completion.key, replace(result, reads=reads) if reads else result

    def _whole_rows(self, results: Iterable[tuple[int, RowResult]]) -> Iterator[RequestOutput]:
        """A row with several answers comes out with its last one."""
        for engine_key, result in results:
            key, index = row_and_answer(engine_key)
            if (answers := self._answers.get(key)) is None:
                yield RequestOutput(key, result)
                continue
            answers[self._names[index]] = result
            if len(done := {name: answer for name, answer in answers.items() if answer}) == len(answers):
                del self._answers[key]
                yield RequestOutput(key, combined(done))

    def _prepare(self, key: int, request: Request | InvalidRowError, row: RowMedia) -> Prepared:
        with self._hooks.in_flight.preparing(key):
            request, own = self._samplings.checked(request)
            if self._processes and isinstance(request, Request) and may_have_media(request):
                prepared = self._processes.outcome(key, request, row)
            else:
                prepared = self._preparer.outcome(key, request, row)
        if not isinstance(prepared, PreparedAsks):
            return self._for_the_engine(prepared, own)
        names = {own_key: self._names[row_and_answer(own_key)[1]] for own_key in prepared.outcomes}
        self._answers[key], asks = dict.fromkeys(names.values()), self._samplings.asks
        return PreparedAsks(
            {one: self._for_the_engine(prepared.outcomes[one], asks[name]) for one, name in names.items()}
        )

    def _for_the_engine(
        self, prepared: PreparedRequest | RowResult, own: Sampling | None
    ) -> PreparedRequest | RowResult:
        """This work is done here, off the engine's thread."""
        if isinstance(prepared, PreparedRequest):
            if own:
                self._processors[prepared.key] = own.output_processor
                prepared = replace(prepared, params=own.params)
            if prepared.reads:
                self._reads[prepared.key] = prepared.reads
            if prepared.media:
                with suppress(LookupError, RuntimeError, ValueError):  # for wrong tensors, the engine says how
                    prepared = replace(prepared, placeholders=self._engine.placeholders(prepared, digest_of))
            _ = prepared.token_array
        return prepared

    @contextmanager
    def _falling_back_to_threads(self) -> Iterator[None]:
        """A processor with remote code may not load in another process."""
        try:
            yield
        except Exception as error:
            self._processes = None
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
