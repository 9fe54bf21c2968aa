"""What a person at a terminal sees in place of the events."""

import shlex
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import chain, product
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from shardgen.errors import ExitCode, JobError, counted, escape_unencodable, printable
from shardgen.inputs.readers.parquet import read_batches
from shardgen.monitoring.events import Event
from shardgen.outputs.answers import column_of
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.manifest import Manifest
from shardgen.stores.location import Stores

EXPORTS = {
    "-o results.jsonl": "To get JSONL or CSV",
    "--format txt": "To put a .txt beside each file",
    "--format txt --extension md": "To put the text beside each document",
    "--format clips -o clips/": "To write each part as a clip, with its text",
    "--format webdataset -o tars/": "To write the tars again with the answers",
}
SHOWN_FAILURES = 10
SHOWN_ANSWERS, ANSWER_CHARACTERS = 3, 200


class TerminalView:
    def __init__(self, stream: TextIO) -> None:
        escape_unencodable(stream)
        # No markup: file names and errors may hold square brackets.
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False)
        spinner = SpinnerColumn("line" if self._console.options.ascii_only else "dots")
        columns = (spinner, BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("loading the model")
        self._failures, self._output = 0, None
        self._speeds: dict[int, tuple[float, float]] = {}  # by worker: rows and tokens per second
        self._parts: dict[int, tuple[int, int]] = {}  # by worker: done and left

    def __call__(self, event: Event) -> None:
        match event["event"]:
            case "job_start":
                self._output = event["settings"]["output"]
                self._bar.update(self._task, total=event["rows"])
                self._bar.start()
            case "model_loaded":
                where = f"{event['device']} in {event['dtype']}"
                self._say(f"{event['model']} on {where}, {event['engine']} engine, batch size {event['batch_size']}")
            case "endpoint_ready":
                self._say(f"{event['model']} at {event['endpoint']}")
            case "progress" if event["tokens_per_second"] is not None:
                left = event["seconds_left"]
                self._speeds[event["worker"]] = event["rows_per_second"], event["recent_tokens_per_second"]
                rows, tokens = map(sum, zip(*self._speeds.values(), strict=True))
                text = f"{rows:.2f} rows/s, {tokens:.0f} tokens/s"
                self._parts[event["worker"]] = event["parts_done"], event["parts_left"]
                done, to_do = map(sum, zip(*self._parts.values(), strict=True))
                if done + to_do:
                    text = f"{done:,}/{done + to_do:,} parts, {tokens:.0f} tokens/s"
                if len(self._speeds) > 1:
                    text += f" from {len(self._speeds)} workers"
                if event["bottleneck"] == "input":
                    text += ", waiting for input"
                text += "" if left is None else f", {timedelta(seconds=round(left))} left"
                self._bar.update(self._task, completed=event["rows_done"], description=text)
            case "row_failed":
                self._failures += 1
                if self._failures <= SHOWN_FAILURES:
                    self._say(f"{event['source']} row {event['row']}: {event['status']}: {event['error']}", "yellow")
                elif self._failures == SHOWN_FAILURES + 1:
                    self._say("More rows failed; the results' error column has each cause.", "yellow")
            case "oom_split":
                self._say(f"Out of memory with {counted(event['batch_size'], 'row')}; trying fewer.", "yellow")
            case "worker_end":
                self._speeds.pop(event["worker"], None)
                if event["exit_code"] not in (ExitCode.DONE, ExitCode.STOPPED):
                    self._say(
                        f"Worker {event['worker']} {'restarts' if event['restarting'] else 'failed'}: {event['error']}",
                        "yellow",
                    )
            case "job_end":
                self._summarise(event)
            case "library_warning":  # the log in the output folder has them
                pass
            case _ if "message" in event:
                self._say(f"{event['level']}: {event['message']}", "yellow")

    def _summarise(self, event: Event) -> None:
        if self._output is None:  # the job never started
            return
        self._bar.stop()
        if counts := ", ".join(f"{count} {status}" for status, count in event["counts"].items() if count):
            self._say(f"Rows: {counts}.")
        if rows := event["rows_generated"]:
            tokens, seconds = counted(event["completion_tokens"], "token"), event["generation_s"]
            parts = f", {counted(event['parts_generated'], 'part')}" if event["parts_generated"] else ""
            self._say(f"This run: {counted(rows, 'row')}{parts} and {tokens} in {seconds:.1f} s.")
        elif not event["exit_code"]:
            self._say("Nothing was left to do.")
        if not event["exit_code"]:
            self._show_results(self._output)

    def _show_results(self, output: str) -> None:
        """Events hold no generated text, so this reads the output folder."""
        folder, export = OutputFolder(Stores(retry_seconds=0).at(output)), "-o results.jsonl"
        with suppress(JobError, OSError, StopIteration, IndexError):
            manifest = Manifest.read(folder)
            export = _suitable_export(manifest)
            self._show_answers(folder, list(manifest.job.asks) if manifest.job else [""])
        self._say(f"Results are in {output}", "green", wraps=False)
        self._say(f"To look through them: shardgen report {shlex.quote(output)}", wraps=False)
        self._say(f"{EXPORTS[export]}: shardgen export {shlex.quote(output)} {export}", wraps=False)

    def _show_answers(self, folder: OutputFolder, asks: Sequence[str]) -> None:
        columns = {ask: (column_of("generated_text", ask), column_of("status", ask)) for ask in asks}
        _, batch = next(read_batches(*folder.results()[0], ["id", *chain(*columns.values())]))
        rows = [row for row in batch.to_pylist() if any(row[text] for text, _ in columns.values())]
        for row, (ask, (text, status)) in product(rows[:SHOWN_ANSWERS], columns.items()):
            shown = " ".join((row[text] or "").split())
            if len(shown) > ANSWER_CHARACTERS:
                shown = f"{shown[:ANSWER_CHARACTERS]}..."
            if row[status] != "ok":
                shown += f" [{'cut off' if row[status] == 'truncated' else row[status]}]"
            label = f"{row['id']!s:.60} {ask}".rstrip()
            self._say(f"  {label}: {shown.lstrip()}")

    def _say(self, text: str, style: str | None = None, wraps: bool = True) -> None:
        """A path or a command must not wrap, so that it can be copied."""
        lines = textwrap.wrap(printable(text), self._console.width, break_long_words=False, break_on_hyphens=False)
        self._console.print("\n".join(lines) if wraps else printable(text), style=style, soft_wrap=True)


def _suitable_export(manifest: Manifest) -> str:
    """A key of EXPORTS."""
    if manifest.job and manifest.job.settings.get("split"):
        return "--format clips -o clips/"
    if all(file.members for file in manifest.files.values()):
        has_pdfs = any(
            name.lower().endswith(".pdf") for file in manifest.files.values() for name in file.members.examples
        )
        return "--format txt --extension md" if has_pdfs else "--format txt"
    return (
        "-o results.jsonl"
        if any(file.is_counted for file in manifest.files.values())
        else "--format webdataset -o tars/"
    )
