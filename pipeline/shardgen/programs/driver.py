"""Running a program for each row. The worker, the early stop, `Generator` and `plan` all come through `drive`."""

import queue
import threading
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from shardgen.inputs.rows import Row
from shardgen.types.answer import Answer, Answers
from shardgen.types.request import GenerationRequest, Submission

# A program yields requests, is sent their answers, and returns the row's. It yields at least once, if only [].
Steps = abc.Generator[list[GenerationRequest], list[Answer], Answers]
Program = Callable[[Row], Steps]

# An input that hangs must not keep a failed or stopped run from ending.
CLOSING_S = 1


class Answerer(Protocol):
    """Anything that can answer requests. `submit` and `flush` run on a thread of their own."""

    def submit(self, submission: Submission) -> None:
        """Waits while there is no room. Raises JobError once it is closed."""

    def follow_up(self, submission: Submission) -> bool:
        """Takes a row's later requests at once, before any new row's. False if they have to be submitted instead."""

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


@dataclass(slots=True)
class _Running:
    steps: Steps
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
                running.prompt_tokens += sum(answer.prompt_tokens for answer in answers)
                running.completion_tokens += sum(answer.completion_tokens for answer in answers)
                try:
                    submission = Submission(key, running.steps.send(answers))
                except StopIteration as ended:
                    finished = Finished(key, ended.value, (running.prompt_tokens, running.completion_tokens))
                else:
                    if not answerer.follow_up(submission):
                        feeder.follow_ups.put(submission)
                    continue
                answerer.release(key)
                del feeder.running[key]
                yield finished
        if feeder.error:
            raise feeder.error
    finally:
        feeder.follow_ups.put(None)
        answerer.close()
        if feeder.is_alive():
            feeder.join(CLOSING_S)


class _Feeder(threading.Thread):
    """Starts each row's program. Later requests of running programs go before new rows."""

    def __init__(self, answerer: Answerer, program: Program, rows: Iterable[Row | Pause]) -> None:
        super().__init__(name="prefetch", daemon=True)
        self._answerer, self._program, self._rows = answerer, program, rows
        self.running: dict[int, _Running] = {}  # by key
        self.follow_ups: queue.SimpleQueue[Submission | None] = queue.SimpleQueue()  # None when the driver has ended
        self.is_read = False
        self.error: BaseException | None = None

    def run(self) -> None:
        with self._noting_errors():
            for row in self._rows:
                while not self.follow_ups.empty():
                    if not self._follow_up():
                        return
                self._start(row)
        self.is_read, goes_on = True, True
        while goes_on:
            with self._noting_errors():
                if self.follow_ups.empty():
                    self._answerer.flush()
                goes_on = self._follow_up()

    def _start(self, row: Row | Pause) -> None:
        if isinstance(row, Row):
            requests = next(steps := self._program(row))
            self.running[row.key] = _Running(steps)
            self._submit(Submission(row.key, requests, row.held_bytes))
        elif row.flush:
            self._answerer.flush()
        else:
            self._answerer.submit(Submission(None, [], row.held_bytes))

    def _follow_up(self) -> bool:
        if submission := self.follow_ups.get():
            self._submit(submission)
        return submission is not None

    def _submit(self, submission: Submission) -> None:
        try:
            self._answerer.submit(submission)
        except BaseException as error:
            self.error = self.error or error  # before the driver can see that no row is left
            del self.running[cast(int, submission.key)]
            raise

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = self.error or error
