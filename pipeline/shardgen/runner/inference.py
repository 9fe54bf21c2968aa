"""A loaded model at work: a stream of requests in, a stream of results out."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from shardgen.engine.build import build_engine
from shardgen.engine.planner import Limits
from shardgen.engine.verdicts import Judge
from shardgen.errors import BadJobError, InvalidRowError, JobError, describe, is_out_of_memory, one_line
from shardgen.kernels.machine import free_host_memory, usable_cores
from shardgen.models.loading import LoadedModel
from shardgen.prepare.preparer import Preparer
from shardgen.records import Emit, Prepared, Request, Result
from shardgen.runner.feed import Feed
from shardgen.settings import GeneratorSettings

# A window is this many batches: more give the planner tighter groups, and cost memory.
WINDOW_BATCHES = 8
MIN_WINDOW_ROWS = 256
WINDOW_MEMORY_SHARE = 1 / 16
MAX_WINDOW_BYTES = {"cpu": 256 << 20, "cuda": 4 << 30}
MAX_PREPARE_THREADS = 8


class Inference:
    def __init__(self, loaded: LoadedModel, settings: GeneratorSettings, emit: Emit) -> None:
        self.input_wait_s = 0.0  # for which the engine had nothing to do
        self._emit, self._warming_up = emit, False
        self._preparer = Preparer(loaded, settings)
        self._judge = Judge(loaded.tokenizer, loaded.end_tokens)
        if not self._preparer.has_chat_template:
            emit("no_chat_template", level="warning", message="the model has no chat template; prompts go as they are")

        def limits_for(batch_size: int) -> Limits:
            own = {name: getattr(settings, name) for name in vars(settings).keys() & Limits.__annotations__}
            own["batch_size"] = max(batch_size, settings.fixed_batch_size or 0)
            return Limits(**own, context_length=loaded.context_length)

        built = build_engine(loaded, settings.engine, settings.batch_size, limits_for, self._emit_unless_warming_up)
        self._engine, self.facts = built.engine, built.facts
        on_gpu = loaded.model.device.type == "cuda"
        self._window_rows = max(MIN_WINDOW_ROWS, WINDOW_BATCHES * built.limits.batch_size)
        share = int(free_host_memory() * WINDOW_MEMORY_SHARE)
        self._window_bytes = min(MAX_WINDOW_BYTES["cuda" if on_gpu else "cpu"], share)
        self._warm_up(on_gpu)

    @property
    def generated_tokens(self) -> int:
        return self._engine.generated_tokens

    def answer(self, requests: Iterable[Request | InvalidRowError]) -> Generator[tuple[int, Result]]:
        """Each request's number and result, as they finish. `requests` is read on another thread."""
        engine = self._engine
        engine.clear()
        threads = min(usable_cores(), MAX_PREPARE_THREADS)
        with closing(Feed(requests, self._prepare, self._window_rows, self._window_bytes, threads)) as feed:
            ended, error = False, None
            while not ended or engine.busy:
                if not ended and not engine.has_waiting:
                    started = time.perf_counter()
                    window = feed.take(wait=not engine.busy)
                    self.input_wait_s += time.perf_counter() - started
                    if window:
                        ended, error = window.last, window.error
                        engine.add(window.requests)
                        window.requests.clear()  # the engine lets go of each row's pixels as soon as it can
                        yield from window.refused
                if engine.busy:
                    yield from ((completion.key, self._judge(completion)) for completion in engine.step())
            if error:
                raise error

    def _prepare(self, key: int, request: Request | InvalidRowError) -> Prepared | Result:
        try:
            if isinstance(request, InvalidRowError):
                raise request
            return self._preparer.prepare(key, request)
        except InvalidRowError as error:
            return Result(status="invalid", error=one_line(str(error)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Result(status="oom", error=f"out of memory while decoding its media ({describe(error)})")

    def _warm_up(self, on_gpu: bool) -> None:
        """Pays first-use costs before timing starts, and finds settings that no row could survive."""
        trials = [Request("Hello", max_new_tokens=3)]
        if self._preparer.takes("image"):
            noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
            trials.append(replace(trials[0], image=Image.fromarray(noise)))
        try:
            prepared = [self._preparer.prepare(0, trial) for trial in trials]
        except InvalidRowError as error:
            raise BadJobError(f"with these settings even a trial request fails: {one_line(str(error))}") from error
        self._warming_up = True
        # On a CPU the vision tower has nothing to compile, and one picture can take many seconds.
        for request in prepared if on_gpu else prepared[:1]:
            self._engine.add([request])
            while self._engine.busy:
                for completion in self._engine.step():
                    if completion.failure and completion.failure.status == "error":
                        raise JobError(f"the model fails on a trial request: {completion.failure.cause}")
        self._warming_up, self._engine.generated_tokens = False, 0

    def _emit_unless_warming_up(self, event: str, level: str = "info", **fields: Any) -> None:
        if not self._warming_up:
            self._emit(event, level, **fields)
