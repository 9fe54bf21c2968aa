"""What a run has to do: its shards, less what the output folder already holds."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from shardgen.errors import BadJobError, JobError
from shardgen.runner.context import Run
from shardgen.runner.reconcile import reconcile
from shardgen.runner.rounds import choose_round
from shardgen.runner.shares import assign
from shardgen.storage.columns import Columns
from shardgen.storage.fingerprint import JobRecord
from shardgen.storage.inputs import InputFile, parse_schema
from shardgen.storage.ledger import Ledger
from shardgen.storage.manifest import Shard
from shardgen.storage.notes import CrashNote, RunNote, crash_tag, read_notes, weigh
from shardgen.storage.output import OutputFolder
from shardgen.storage.schema import check_ids
from shardgen.storage.survey import ShardState


@dataclass(frozen=True)
class Task:
    """A shard whose result file this run has to publish."""

    state: ShardState
    file: InputFile
    rows: int  # the shard's first so many
    rows_left: int  # of those, how many need the model; in a retry, at most

    @property
    def shard(self) -> Shard:
        return self.state.shard


class Work:
    """Making one writes nothing, and raises for whatever can be known to be wrong by now."""

    def __init__(self, run: Run, output: OutputFolder, ledger: Ledger, compare_all: bool = False) -> None:
        self.output, self.ledger, self.columns, self._run = output, ledger, Columns.of(dict(run.spec)), run
        self.reading = self.columns.reading(ledger)
        notes = read_notes(output, "running", RunNote)
        others_running = any(
            note.shards and note.expires > time.time() for place, note in notes.items() if place.name != run.note_name
        )
        self._earlier_notes, self._temporary = set(notes), [file.place for file in output.files("tmp")]
        self.found = state = reconcile(run, output, ledger, others_running, compare_all)
        self.record, self.manifest, self.put_off = state.record, state.wanted, state.put_off
        self.schema = parse_schema(self.record.schema)

        self._crashes = read_notes(output, "crashes", CrashNote)
        self.tasks: list[Task] = []
        self.skipped: list[ShardState] = []
        self.counts: dict[int, Counter[str]] = {}  # by shard: its results so far
        self._share_out(retry=run.spec.retry_failed and not compare_all)
        self.rows = sum(task.rows for task in self.tasks) + sum(state.published_rows for state in self.skipped)
        self.files = list({task.file.source: task.file for task in self.tasks}.values())
        for file in self.files:
            check_ids(file, self.columns, self.schema)

    @property
    def deletes_results(self) -> bool:
        return bool(self.found.outdated)

    def has_grown(self) -> bool:
        """Whether a peer has added shards since, of which some may be this worker's."""
        return self._run.has_peers and self.manifest.latest(self.output).next_number > self.manifest.next_number

    def begin(self, record: JobRecord) -> bool:
        """Ties the folder to `record` and the inputs. False if another worker has just changed the manifest."""
        state, stored = self.found, self.found.survey.manifest
        if state.outdated and not self.tasks and self._run.spec.worker_count > 1:
            return True  # results are deleted only by a worker whose model has loaded
        self.record = self.manifest.job = record
        fingerprint = record.fingerprint()
        self.tags = {
            task.shard.number: crash_tag(fingerprint, task.file.signature, self.round.number) for task in self.tasks
        }
        self.suspicions = weigh(list(self._crashes.values()), self.tags)
        try:
            # First, as the manifest may cease to name their shards. Another worker may have redone some by now.
            doomed = state.outdated + state.survey.damaged + state.spent
            self.output.delete(file.place for file in doomed if file.place.stat() == file.entry)
            if not stored.append(self.manifest, self.output):
                return False
        except JobError:
            if self.tasks or state.outdated or record != stored.job:  # else a finished job's folder may be read-only
                raise
        if self._run.spec.worker_count > 1 and self.manifest.borders and stored.next_number < self.manifest.next_number:
            new = self.manifest.next_number - stored.next_number
            message = (
                f"{new} shards of new input were added. Workers that are running or start later do their share of "
                "them; if some have ended already, run the job again. `shardgen status` tells"
            )
            self._run.emit("new_input", "warning", shards=new, message=message)
        if state.outdated:
            message = f"{len(state.outdated)} outdated files were deleted: {'; '.join(state.reasons[:5]) or 'strays'}"
            self._run.emit("overwriting", "warning", files=len(state.outdated), message=message)
        return True

    def finish(self) -> None:
        """Sweeps up after the runs before this one."""
        open_shards = {number for number, shard in self.found.survey.states.items() if not shard.complete}
        open_shards -= {task.shard.number for task in self.tasks}
        with suppress(JobError):
            crashes, notes = read_notes(self.output, "crashes", CrashNote), read_notes(self.output, "running", RunNote)
            spent = [place for place, note in crashes.items() if not open_shards & set(map(int, note.tags))]
            # Peers' notes count until they expire. A lone worker takes those from before it for dead runs'.
            dead = {
                place
                for place, note in notes.items()
                if note.expires < time.time()
                or place.name.startswith(self._run.id)
                or (
                    place in self._earlier_notes
                    and (not self._run.has_peers or place.name.endswith(f"-{self._run.worker}.json"))
                )
            }
            self.output.delete([*spent, *dead, *(self._temporary if dead == notes.keys() else ())])

    def _share_out(self, retry: bool) -> None:
        spec, state = self._run.spec, self.found
        sources = set(state.sources)
        shards = [shard for shard in state.survey.states.values() if shard.shard.source in sources]
        if spec.start_shard > shards[-1].shard.number:
            raise BadJobError(
                f"start_shard (--start-shard) must be from 0 to {shards[-1].shard.number}, the job's last shard, "
                f"not {spec.start_shard}"
            )
        allowed, wanted = spec.limit or 2**63, []
        for shard in shards:
            if shard.shard.number >= spec.start_shard and allowed:
                wanted.append((shard, min(shard.shard.rows, allowed)))
                allowed -= wanted[-1][1]
        unfinished = {
            shard.shard.number for shard, rows in wanted if not shard.published or shard.published_rows < rows
        }
        limit = max(
            spec.max_new_tokens * ("max_new_tokens" in spec.model_fields_set), self.record.settings["max_new_tokens"]
        )
        crashed = {number for note in self._crashes.values() for number in note.rounds}
        self.round = choose_round([shard for shard, _ in wanted], limit if retry else 0, crashed)
        if spec.worker_count > 1:
            owners = assign(self.manifest.shards, self.manifest.borders, spec.worker_count)
            wanted = [(shard, rows) for shard, rows in wanted if owners[shard.shard.number] == spec.worker_index]
        for shard, rows in wanted:
            due = sum(self.round.rows_due(receipt) for _, receipt in shard.saved)
            if due and rows < shard.published_rows:
                raise BadJobError(
                    f"--limit ends inside the results of shard {shard.shard.number}, and --retry-failed redoes a "
                    f"result file's failures together; raise the limit by {shard.published_rows - rows}"
                )
            rows, number = max(rows, shard.published_rows), shard.shard.number  # a result file never gets shorter
            self.counts[number] = shard.counts(rows)
            if due or number in unfinished:
                left = min(rows, rows - self.counts[number].total() + due)
                self.tasks.append(Task(shard, state.files[shard.shard.source], rows, left))
            else:
                self.skipped.append(shard)
