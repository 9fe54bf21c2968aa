"""Running a program for each row. The worker, the early stop, `Generator` and `plan` all come through `drive`."""

import queue
import threading
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from shardgen.inputs.rows import Row
from shardgen.types.answer import Answer, Answers, Failure
from shardgen.types.parts import Part, Split, SplitRequest
from shardgen.types.request import GenerationRequest, Submission


class Fork(NamedTuple):
    """Programs that run side by side, each under a key of its own. One is started only when there is room for it."""

    programs: Iterator[tuple[int, abc.Generator[list[GenerationRequest], list[Answer], Any]]]


class Joined(NamedTuple):
    answers: Answers
    parts: Sequence[Part]


# A program yields requests, is sent their answers, and returns the row's. Its last yield is a list, if only [].
Asking = abc.Generator[list[GenerationRequest], list[Answer], Answers]
# It may also yield a `SplitRequest`, and is sent a `Split` or a `Failure`; or a `Fork`, which it waits for.
Steps = abc.Generator[list[GenerationRequest] | SplitRequest | Fork, Any, Answers | Joined]
Program = Callable[[Row], Steps]

# Rows that are being split, or downloaded for that. Each holds its file until its parts have been answered.
MAX_SPLITTING = 64
# An input that hangs must not keep a failed or stopped run from ending.
CLOSING_S = 1


class Answerer(Protocol):
    """Anything that can answer requests. `submit` and `flush` run on a thread of their own."""

    def submit(self, submission: Submission) -> None:
        """Waits while there is no room. Raises JobError once it is closed."""

    def follow_up(self, submission: Submission) -> bool:
        """Takes a row's later requests at once, before any new row's. False if they have to be submitted instead."""

    def split(self, request: SplitRequest) -> "Future[Split | Failure]":
        """Returns at once."""

    def release(self, key: int) -> None:
        """Says that a row will make no more requests."""

    def flush(self) -> None:
        """Says that nothing more is coming for now, and waits until what was submitted has been started."""

    def poll(self) -> Iterable[tuple[int, list[Answer]]]:
        """Works, or waits a moment. Returns the submissions that are finished, each with its answers in order."""

    def close(self) -> None: ...


class Pause(NamedTuple):
    """May stand among the rows. It waits for room for so many bytes, and with `flush` until all rows have started."""

    held_bytes: int = 0
    flush: bool = False


class Finished(NamedTuple):
    key: int  # of the row
    answers: Answers
    spent: tuple[int, int]  # the prompt and completion tokens of all the requests that its program made
    parts: Sequence[Part] = ()


@dataclass(slots=True)
class _Running:
    key: int
    steps: abc.Generator[Any, Any, Any]
    held_bytes: int = 0
    parent: "_Running | None" = None
    awaited: int = 0  # of its fork: the programs that are running, and one more while others are still to start
    prompt_tokens: int = 0
    completion_tokens: int = 0


def drive(
    answerer: Answerer, program: Program, rows: Iterable[Row | Pause], before_poll: Callable[[], object] = bool
) -> abc.Generator[Finished, None, None]:
    """Yields each row as it finishes, and then closes `answerer`. Close the iterator if you stop early.

    `rows` is read on another thread. If that raises, the rows before it are finished first.
    """
    feeder = _Feeder(answerer, program, rows)
    try:
        feeder.start()
        while not feeder.is_read or feeder.running:
            before_poll()
            for key, answers in answerer.poll():
                running = feeder.running[key]
                payer = running.parent or running
                payer.prompt_tokens += sum(answer.prompt_tokens for answer in answers)
                payer.completion_tokens += sum(answer.completion_tokens for answer in answers)
                try:
                    submission = Submission(key, running.steps.send(answers))
                except StopIteration as ended:
                    outcome = ended.value if isinstance(ended.value, Joined) else (ended.value, ())
                else:
                    if not answerer.follow_up(submission):
                        feeder.tasks.put(partial(feeder.submit, running, submission))
                    continue
                answerer.release(key)
                del feeder.running[key]
                if running.parent:
                    feeder.tasks.put(partial(feeder.count_ended, running.parent))
                else:
                    yield Finished(key, outcome[0], (running.prompt_tokens, running.completion_tokens), outcome[1])
        if feeder.error:
            raise feeder.error
    finally:
        feeder.tasks.put(None)
        answerer.close()
        if feeder.is_alive():
            feeder.join(CLOSING_S)


class _Feeder(threading.Thread):
    """Starts each row's program. Later requests of running programs go first, then rows' parts, and then new rows."""

    def __init__(self, answerer: Answerer, program: Program, rows: Iterable[Row | Pause]) -> None:
        super().__init__(name="prefetch", daemon=True)
        self._answerer, self._program, self._rows = answerer, program, rows
        self.running: dict[int, _Running] = {}  # by key
        # What other threads leave for this one. None says that the driver has ended.
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._forks: deque[tuple[_Running, Fork]] = deque()
        self._splitting = 0
        self.is_read = self._has_ended = False
        self.error: BaseException | None = None

    def run(self) -> None:
        with self._noting_errors():
            for row in self._rows:
                self._catch_up(0 if isinstance(row, Pause) and row.flush else MAX_SPLITTING - 1)
                if self._has_ended:
                    return
                self._start(row)
        self.is_read = True
        while not self._has_ended:
            with self._noting_errors():
                self._catch_up(MAX_SPLITTING)
                if not self._has_ended:
                    self._answerer.flush()
                    self._do_task()

    def submit(self, running: _Running, submission: Submission) -> None:
        with self._dropping_on_error(running):
            self._answerer.submit(submission)

    def count_ended(self, parent: _Running) -> None:
        parent.awaited -= 1
        if not parent.awaited and parent.key in self.running:
            self._advance(parent)

    def _catch_up(self, most_splitting: int) -> None:
        while not self._has_ended and (not self.tasks.empty() or self._forks or self._splitting > most_splitting):
            if self._forks and self.tasks.empty():
                self._start_part(*self._forks[0])
            else:
                self._do_task()

    def _do_task(self) -> None:
        if task := self.tasks.get():
            task()
        else:
            self._has_ended = True

    def _start(self, row: Row | Pause) -> None:
        if isinstance(row, Row):
            self.running[row.key] = running = _Running(row.key, self._program(row), row.held_bytes)
            self._advance(running)
        elif row.flush:
            self._answerer.flush()
        else:
            self._answerer.submit(Submission(None, [], row.held_bytes))

    def _start_part(self, parent: _Running, fork: Fork) -> None:
        with self._dropping_on_error(parent):
            found = next(fork.programs, None) if parent.key in self.running else None
        if found:
            self.running[found[0]] = part = _Running(*found, parent.held_bytes, parent)
            parent.awaited, parent.held_bytes = parent.awaited + 1, 0
            self._advance(part)
        else:
            self._forks.popleft()
            self.count_ended(parent)

    def _advance(self, running: _Running, split: "Future[Split | Failure] | None" = None) -> None:
        self._splitting -= split is not None
        with self._dropping_on_error(running):
            wanted = running.steps.send(split.result() if split else None)
            if isinstance(wanted, SplitRequest):
                future = self._answerer.split(wanted)
                self._splitting += 1
                future.add_done_callback(lambda done: self.tasks.put(partial(self._advance, running, done)))
            elif isinstance(wanted, Fork):
                running.awaited = 1
                self._forks.append((running, wanted))
            else:
                self._answerer.submit(Submission(running.key, wanted, running.held_bytes))

    @contextmanager
    def _dropping_on_error(self, running: _Running) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = self.error or error  # before the driver can see that no row is left
            for one in filter(None, (running, running.parent)):
                self.running.pop(one.key, None)
            raise

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = self.error or error
