"""A loaded model at work: a stream of requests in, a stream of results out."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardgen.engine.base import Observer
from shardgen.engine.build import build_engine, is_on_gpu
from shardgen.errors import InvalidRowError, JobError, describe
from shardgen.kernels.device import reserved_gpu_memory
from shardgen.kernels.machine import free_host_memory
from shardgen.models.loading import LoadedModel
from shardgen.prepare.preparer import ModelInputs, Preparer
from shardgen.prepare.trials import trial_requests
from shardgen.records import Completion, Emit, Prepared, Request, Result
from shardgen.runner.board import Board
from shardgen.runner.duplicates import Duplicates, digest_of
from shardgen.runner.feed import Feed, Item, may_have_media, preparing_threads
from shardgen.runner.preparing import PreparingProcesses, Setup
from shardgen.runner.stop import POLL_S, Stop
from shardgen.runner.tally import SAVINGS
from shardgen.runner.wishes import drafter_of, idle_settings, rules_of, wishes_of
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores

# A window is this many batches: more give the planner tighter groups, and cost memory.
WINDOW_BATCHES = 8
MIN_WINDOW_ROWS = 256
# Repeats of rows that are under way take no room in the engine, but their input columns wait in memory.
REPEATED_WINDOWS = 16
WINDOW_MEMORY_SHARE = 1 / 16
MAX_WINDOW_BYTES = {"cpu": 256 << 20, "cuda": 4 << 30}


@dataclass(frozen=True)
class Surroundings:
    """What a job adds to plain generation."""

    stores: Stores = field(default_factory=Stores)
    board: Board = field(default_factory=Board)
    stop: Stop = field(default_factory=Stop)
    raised_limit: int = 0  # in place of max_new_tokens, as far as a row's context has room
    neighbours: int = 1  # the workers that share the host's memory
    saves_as_it_goes: bool = False
    is_supervised: bool = False  # then requests come from files, and another process can prepare them as well


class Inference:
    def __init__(self, loaded: LoadedModel, settings: GeneratorSettings, emit: Emit, around: Surroundings) -> None:
        self._board, self._stop = around.board, around.stop
        self._clock: tuple[float, float | None] = 0, None  # seconds spent in steps, and when this one began
        self.steps, self.is_slow_fallback = 0, False
        self._emit, self._warming_up = emit, False
        self._device = loaded.model.device
        self._loaded, self._threads = loaded, preparing_threads(settings)
        self._preparer = Preparer(loaded, settings, around.stores, around.raised_limit)
        rules, self._judge = rules_of(settings, loaded)
        if idle := idle_settings(settings):
            emit("settings_without_effect", level="warning", message=idle)
        if not self._preparer.has_chat_template and not settings.raw:
            emit("no_chat_template", level="warning", message="the model has no chat template; prompts go as they are")

        samples = trial_requests(loaded, settings, around.stores)
        on_gpu = is_on_gpu(loaded)
        # On a CPU the model wants every core in any case.
        self._processes: PreparingProcesses | None = None
        if on_gpu and around.is_supervised and loaded.processor is not loaded.tokenizer:
            model = replace(ModelInputs.of(loaded), device=torch.device("cpu"))
            setup = Setup(model, settings, around.raised_limit, around.stores.patience_s)
            with self._or_in_threads():
                self._processes = PreparingProcesses(setup, self._device.type == "cuda", emit, around.board)
        wishes = replace(
            wishes_of(settings, loaded),
            params=rules,
            drafter=drafter_of(settings, loaded),
            neighbours=1 if on_gpu else around.neighbours,
            early_answers=around.saves_as_it_goes,
        )
        built = build_engine(loaded, wishes, samples, self._emit_unless_warming_up)
        self._engine, self.facts = built.engine, built.facts
        self._window_rows = window_rows(built.limits.batch_size)
        share = int(free_host_memory() * WINDOW_MEMORY_SHARE / around.neighbours)
        self._window_bytes = min(MAX_WINDOW_BYTES["cuda" if on_gpu else "cpu"], share)
        # On a CPU the vision tower has nothing to compile, and one picture can take many seconds.
        self._warm_up(samples if on_gpu else samples[:1])
        if self._processes:
            with self._or_in_threads():
                self._processes.wait_until_ready()

    @property
    def generated_tokens(self) -> int:
        return self._engine.counts["generated_tokens"]

    @property
    def busy_s(self) -> float:
        """The rest of the time, the engine waited for rows."""
        before, since = self._clock
        return before + (0 if since is None else time.perf_counter() - since)

    @property
    def savings(self) -> dict[str, int]:
        return {name: max(0, self._engine.counts[name]) for name in SAVINGS}

    @property
    def gpu_memory_bytes(self) -> int | None:
        return reserved_gpu_memory(self._device)

    def follow(self, settings: GeneratorSettings) -> None:
        """Changes how to prompt and generate, between two calls of `answer`."""
        self._preparer = self._preparer.following(settings)
        self._engine.params, self._judge = rules_of(settings, self._loaded)

    def answer(
        self,
        items: Iterable[Item],
        deliver: Callable[[int, Result], None],
        on_text: Callable[[str, str], None] | None = None,
    ) -> None:
        """Delivers each request's result under its key, as it finishes. `items` is read on another thread.

        `on_text` gets a growing answer and its thinking.
        """
        engine, delivered = self._engine, set()  # in this step, as an engine may report a row before the step ends
        duplicates = Duplicates(lambda completion: deliver(completion.key, self._judge(completion)), engine.counts)

        def finish(completion: Completion) -> None:
            if completion.key not in delivered:
                delivered.add(completion.key)
                duplicates.finish(completion)

        engine.clear()
        self._preparer.visuals.decoded.clear()  # a file may have changed since the last call
        engine.observer = Observer(self._board.running, finish, self._stop.check)
        if on_text:
            engine.observer = engine.observer._replace(
                grew=lambda own: on_text(*self._judge.texts(own.completion())[:2])
            )
        with closing(Feed(items, self._prepare, self._window_rows, self._window_bytes, self._threads)) as feed:
            ended, error, most_repeats = False, None, 1
            while not ended or engine.busy:
                self._stop.check()
                if not ended and not engine.has_waiting and duplicates.waiting < most_repeats:
                    window = feed.take(timeout=0 if engine.busy else POLL_S)
                    if window:
                        ended, error = window.last, window.error
                        most_repeats = max(1, REPEATED_WINDOWS * len(window.requests))
                        is_sampled = engine.params.temperature
                        engine.add([own for own in window.requests if is_sampled or duplicates.is_new(own)])
                        window.requests.clear()  # the engine lets go of each row's pixels as soon as it can
                        for key, result in window.refused:
                            deliver(key, result)
                if engine.busy:
                    self._clock = self._clock[0], time.perf_counter()
                    completions = engine.step()
                    self.steps += 1
                    self._board.running([])
                    for completion in completions:
                        finish(completion)
                    delivered.clear()
                    self._clock = self.busy_s, None
            if error:
                raise error

    def _prepare(self, key: int, request: Request | InvalidRowError) -> Prepared | Result:
        with self._board.preparing(key):
            if self._processes and isinstance(request, Request) and may_have_media(request):
                prepared = self._processes.outcome(key, request)
            else:
                prepared = self._preparer.outcome(key, request)
        if isinstance(prepared, Prepared) and prepared.media:
            with suppress(LookupError, RuntimeError, ValueError):  # ready tensors may be wrong; the engine will say how
                prepared = replace(prepared, placeholders=self._engine.placeholders(prepared, digest_of))
        if isinstance(prepared, Prepared):
            _ = prepared.token_array  # made here, off the engine's thread
        return prepared

    @contextmanager
    def _or_in_threads(self) -> Iterator[None]:
        """A processor with code of its own may not survive the way to another process."""
        try:
            yield
        except Exception as error:
            self._processes, message = (
                None,
                f"media is prepared in threads, which slow the model down: {describe(error)}",
            )
            self._emit("preparing_in_threads", level="warning", message=message)

    def _warm_up(self, samples: list[Prepared]) -> None:
        """Pays first-use costs before timing starts."""
        self._warming_up = True
        for request in samples:
            self._engine.add([request])
            while self._engine.busy:
                for completion in self._engine.step():
                    if completion.failure and completion.failure.status == "error":
                        raise JobError(f"the model fails on a trial request: {completion.failure.cause}")
        self._warming_up = False
        self._engine.counts.clear()

    def _emit_unless_warming_up(self, event: str, level: str = "info", **details: Any) -> None:
        self.is_slow_fallback |= event in ("engine_fallback", "slow_kernels")
        if not self._warming_up:
            self._emit(event, level, **details)


def window_rows(batch_size: int) -> int:
    return max(MIN_WINDOW_ROWS, WINDOW_BATCHES * batch_size)
