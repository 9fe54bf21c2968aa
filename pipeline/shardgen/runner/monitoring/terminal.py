"""What a person at a terminal sees in place of the events."""

from datetime import timedelta
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from shardgen.errors import ExitCode, printable
from shardgen.runner.monitoring.events import Event

SHOWN_FAILURES = 10


class TerminalView:
    def __init__(self, stream: TextIO) -> None:
        # No markup: file names and errors may hold square brackets.
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("loading the model")
        self._failures, self._output = 0, None
        self._speeds: dict[int, float] = {}  # by worker

    def __call__(self, event: Event) -> None:
        match event["event"]:
            case "job_start":
                self._output = event["settings"]["output"]
                self._bar.update(self._task, total=event["rows"])
                self._bar.start()
            case "model_loaded":
                where = f"{event['device']} in {event['dtype']}"
                self._say(f"{event['model']} on {where}, {event['engine']} engine, batch size {event['batch_size']}")
            case "progress" if event["tokens_per_second"] is not None:
                left = event["seconds_left"]
                self._speeds[event["worker"]] = event["recent_tokens_per_second"]
                text = f"{sum(self._speeds.values()):.0f} tokens/s"
                text += f" from {len(self._speeds)} workers" * (len(self._speeds) > 1)
                text += ", waiting for input" * (event["bottleneck"] == "input")
                text += "" if left is None else f", {timedelta(seconds=round(left))} left"
                self._bar.update(self._task, completed=event["rows_done"], description=text)
            case "row_failed":
                self._failures += 1
                if self._failures <= SHOWN_FAILURES:
                    self._say(f"{event['source']} row {event['row']}: {event['status']}: {event['error']}", "yellow")
                elif self._failures == SHOWN_FAILURES + 1:
                    self._say("More rows failed; the results' error column has each cause.", "yellow")
            case "oom_split":
                self._say(f"Out of memory with {event['batch_size']} rows; trying fewer.", "yellow")
            case "worker_end":
                self._speeds.pop(event["worker"], None)
                if event["exit_code"] not in (ExitCode.DONE, ExitCode.STOPPED):
                    self._say(
                        f"Worker {event['worker']} {'restarts' if event['restarting'] else 'failed'}: {event['error']}",
                        "yellow",
                    )
            case "job_end":
                self._summarise(event)
            case _ if "message" in event:
                self._say(f"{event['level']}: {event['message']}", "yellow")

    def _summarise(self, event: Event) -> None:
        if self._output is None:  # the job never started
            return
        self._bar.stop()
        if counts := ", ".join(f"{count} {status}" for status, count in event["counts"].items() if count):
            self._say(f"Rows: {counts}.")
        if event["rows_generated"]:
            tokens, seconds = event["completion_tokens"], event["generation_s"]
            self._say(f"This run: {event['rows_generated']} rows and {tokens} tokens in {seconds:.1f} s.")
        elif not event["exit_code"]:
            self._say("Nothing was left to do.")
        if not event["exit_code"]:
            self._say(f"Results are in {self._output}", "green")

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)
