"""What a run has to do: its shards, less what the output folder already holds."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from shardgen.errors import BadJobError, counted
from shardgen.inputs.files import InputFile, inspect_file, parse_schema
from shardgen.job.checks import check_paths
from shardgen.job.context import RunContext
from shardgen.job.resume import changed_error, resume
from shardgen.job.retries import choose_round
from shardgen.job.shares import assign
from shardgen.media.reach import media_roots
from shardgen.outputs.answers import NEEDED_COLUMNS, PARTS
from shardgen.outputs.changed_media import ChangedMedia
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.listings import StoredListing
from shardgen.outputs.manifest import Shard
from shardgen.outputs.results import FILES
from shardgen.outputs.run_records import CrashRecord, LeaseRecord, read_records
from shardgen.outputs.schema import check_ids
from shardgen.outputs.state import ShardState
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.programs.precedence import Precedence, overridden_options

FIRST_ROWS = 256  # of the job, which decide whether it stops early
# The media of so many finished rows is compared at the start, and that of the rest after the work.
COMPARED_AT_START_ROWS = 100_000


@dataclass(frozen=True)
class Task:
    """A shard whose result file this run has to publish."""

    state: ShardState
    file: InputFile
    rows: int  # how many of the shard's rows to cover; fewer than all under --limit
    rows_left: int  # how many of those need the model; an upper bound in a retry
    to_the_end: bool = False  # for a tar, whose `rows` is then an estimate

    @property
    def shard(self) -> Shard:
        return self.state.shard

    @property
    def stop(self) -> int:
        """The row of its file at which to stop reading."""
        return 2**62 if self.to_the_end else self.shard.start + self.rows


class Work:
    """A run's tasks, for the lifecycle and for `shardgen plan`.

    Making one writes nothing, and raises for a bad input or output. Only the first pass retries failed rows, and only
    it may defer comparing large inputs.
    """

    def __init__(
        self,
        run: RunContext,
        output: OutputFolder,
        cache: VerificationCache,
        is_first_pass: bool = True,
        shared: StoredListing | None = None,
    ) -> None:
        self.output, self.cache = output, cache
        self.leases = read_records(output, "running", LeaseRecord)
        self.temporary_files = [file.location for file in output.files("tmp")]
        others = (lease for location, lease in self.leases.items() if location.name != run.lease_name)
        others_running = any(lease.shards and lease.expires > time.time() for lease in others)
        self.resumed = resume(run, output, cache, others_running, is_first_pass, shared)
        self.record, self.manifest = self.resumed.record, self.resumed.manifest
        self.schema = parse_schema(self.record.schema)
        self.has_parts = PARTS in self.schema.names
        self.overridden_options = overridden_options(run.spec)
        # A job's columns are fixed by its first run.
        unfit = [name for name, column in NEEDED_COLUMNS.items() if column not in self.schema.names]
        unfit = [name for name in unfit if name not in self.overridden_options]
        self.columns = replace(self.resumed.columns, options_without_column=unfit)
        self._read_options = self.columns.read_options(cache)
        self.settings = self.record.applied_to(run.spec)
        self.precedence = Precedence(self.settings, self.overridden_options, self.record.retry_limits(run.spec))
        self.crashes = list(read_records(output, "crashes", CrashRecord).values())

        self.tasks: list[Task] = []
        self.skipped: list[ShardState] = []
        self.first_rows: list[tuple[ShardState, range]] = []  # whoever has them, and done or not
        self.counts: dict[int, Counter[str]] = {}  # by shard: its results so far, by status
        self._choose_tasks(run, is_first_pass)
        self.rows = sum(task.rows for task in self.tasks) + sum(state.published_rows for state in self.skipped)
        self.rows_left = sum(task.rows_left for task in self.tasks)
        self.files = list({task.file.source: task.file for task in self.tasks}.values())
        for file in self.files:
            check_ids(file, self.columns, self.schema)
        if not (run.worker.in_pool or self.resumed.joined):
            check_paths(self.files, self.columns, media_roots(run.spec.media_root, run.stores))

    @property
    def rows_sample(self) -> bool:
        """Whether some of its rows have a temperature of their own."""
        return any("temperature" in file.request_options for file in self.files) and (
            "temperature" not in self.overridden_options
        )

    @property
    def draws(self) -> bool:
        return bool(self.rows_sample or self.columns.samples or self.columns.graph.may_redraw)

    def open(self, source: str) -> InputFile:
        """Any input of the job, also one that is finished or another worker's."""
        if source not in (files := self.resumed.files):
            files[source] = inspect_file(*self.resumed.tables[source][:2], source, self._read_options)
        return files[source]

    def save_cache(self) -> None:
        self.cache.save(merge=not self.resumed.deferred)

    def _choose_tasks(self, run: RunContext, is_first_pass: bool) -> None:
        spec, sources, retry = run.spec, set(self.resumed.sources), run.spec.retry_failed and is_first_pass
        states = [state for state in self.resumed.output_state.states.values() if state.shard.source in sources]
        if states and spec.start_shard > states[-1].shard.number:
            raise BadJobError(
                f"start_shard (--start-shard) must be from 0 to {states[-1].shard.number}, the job's last shard, "
                f"not {spec.start_shard}"
            )
        allowed, wanted = spec.limit or 2**63, []  # each shard in range, with how many of its rows are
        cut_short: set[str] = set()  # sources
        for state in states:
            if state.shard.number >= spec.start_shard and allowed:
                rows, source = state.rows, state.shard.source
                if spec.limit and not state.shard.is_counted and not state.complete:
                    rows = self.open(source).count_up_to(allowed + 1)
                wanted.append((state, min(rows, allowed)))
                cut_short |= {source} if rows > allowed else set()
                allowed -= wanted[-1][1]
        if cut_short or len(wanted) < len(states):
            self._refuse_to_lose_results({state.shard.number: rows for state, rows in wanted})
        left = FIRST_ROWS
        for state, rows in wanted:
            if count := min(left, rows):
                self.first_rows.append((state, range(state.shard.start, state.shard.start + count)))
                left -= count
        given_limit = spec.max_new_tokens if "max_new_tokens" in spec.model_fields_set else 0
        retry_limit = max(given_limit, self.record.settings["max_new_tokens"]) if retry else 0
        crashed = {number for crash in self.crashes for number in crash.rounds}
        has_steps = bool(spec.ask) or self.columns.graph.may_redraw
        self.round = choose_round([state for state, _ in wanted], retry_limit, crashed, has_steps)
        if spec.worker_count > 1:
            owners = assign(self.manifest.shards, self.manifest.borders, spec.worker_count)
            wanted = [(state, rows) for state, rows in wanted if owners[state.shard.number] == spec.worker_index]
        self._find_stale_rows(run, [state for state, _ in wanted], may_defer=is_first_pass and not retry)
        for state, rows in wanted:
            number, due = state.shard.number, sum(self.round.rows_due(saved.metadata) for saved in state.saved)
            if due and rows < state.published_rows and spec.limit:
                raise BadJobError(
                    f"--limit ends inside the results of shard {number}, and --retry-failed redoes a "
                    f"result file's failures together; raise the limit by {state.published_rows - rows}"
                )
            to_the_end = not state.shard.is_counted and state.shard.source not in cut_short
            is_unfinished = not state.published or state.published_rows < rows or (to_the_end and not state.complete)
            rows = max(rows, state.published_rows)  # a result file never gets shorter
            self.counts[number] = state.counts(rows)
            due += len(set[int]().union(*state.stale.values()))
            if due or is_unfinished:
                left = min(rows, rows - self.counts[number].total() + due)
                self.tasks.append(Task(state, self.open(state.shard.source), rows, left, to_the_end))
            else:
                self.skipped.append(state)

    def _refuse_to_lose_results(self, covered: dict[int, int]) -> None:
        """`covered` has, by shard, the rows that a run of only a part of the job would do."""
        lost = self.resumed.outdated_rows
        if any(rows > covered.get(shard, 0) for shard, rows in lost.items()):
            raise BadJobError(
                f"--overwrite would delete {counted(sum(lost.values()), 'result')}, and this run would redo only some. "
                "For a trial, choose another --output; to redo them all, leave out --limit and --start-shard"
            )

    def _find_stale_rows(self, run: RunContext, states: list[ShardState], may_defer: bool) -> None:
        changed, allowance = ChangedMedia(self.output, self.manifest, self.cache), COMPARED_AT_START_ROWS
        if self.resumed.joined:  # it starts at once, unless it has to find the same rows to redo as its pool
            allowance = 2**63 if run.spec.overwrite else 0
        for state in states:
            for saved in (saved for saved in state.saved if FILES in saved.metadata.uses):
                allowance -= saved.metadata.rows
                if allowance < 0 and may_defer and state.complete:
                    self.resumed.deferred.append(state.shard.source)
                    continue
                with suppress(BadJobError):  # another worker has just replaced or deleted it
                    state.stale[saved.file.location] = set(rows := changed.rows_of(saved))
                if state.stale.get(saved.file.location) and not run.spec.overwrite:
                    raise changed_error(rows[min(rows)], "it has other content")
            self.cache.save_if_due()
        if any(any(state.stale.values()) for state in states) and not self.round.limit:
            # In a later round, so that a checkpoint of the new answers outlives a stop.
            self.round = self.round._replace(number=self.round.number + 1)
