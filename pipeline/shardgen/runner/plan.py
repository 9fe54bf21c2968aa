"""`shardgen plan`: what a run would do and cost. No weight is loaded, and nothing is written."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from shardgen.errors import BadJobError
from shardgen.runner.announcing import warn_of_surprises
from shardgen.runner.census import BadRows, Bin, Census, Groups, Lengths
from shardgen.runner.context import Run, new_id
from shardgen.runner.stop import POLL_S, Stop
from shardgen.runner.work import Task, Work
from shardgen.settings import JobSpec
from shardgen.storage.columns import requests_in
from shardgen.storage.inputs import RowReader
from shardgen.storage.ledger import Ledger
from shardgen.storage.manifest import Manifest
from shardgen.storage.notes import latest_speed
from shardgen.storage.output import OutputFolder
from shardgen.storage.readers.parquet import read_batches
from shardgen.storage.repeats import RepeatedIds
from shardgen.storage.schema import input_side

if TYPE_CHECKING:
    from shardgen.engine.forecast import Forecast
    from shardgen.runner.feed import Item

GPU_GIB = {"H200": 139.8, "H100": 79.2, "B200": 178.4, "A100": 79.2, "A100-40": 39.5, "L40S": 44.4, "L4": 22.0}
# A sample is this many stretches of rows at most, since reaching a row may mean reading its row group.
STRETCHES = 64
WINDOW_BYTES = 64 << 20
# An earlier run whose prompts differ in length by more than this says little about the speed.
SIMILAR_RATIO = 1.25


@dataclass(frozen=True)
class Memory:
    gpu: str
    gpu_bytes: int
    weights_bytes: int
    working_bytes: int
    cache_bytes: int  # that the engine will take
    cache_needed_bytes: int  # by a full batch of average rows, each at its token limit
    largest_row_bytes: int
    fits: bool  # with room for the largest row


@dataclass(frozen=True)
class Estimate:
    earlier: str
    rows_per_second: float  # of one worker
    gpu_hours: float


@dataclass(frozen=True)
class Plan:
    model: str
    dtype: str
    engine: str
    batch_size: int
    files: int
    shards: int
    shards_left: int
    rows: int
    rows_left: int
    rows_read: int
    sampled: bool
    bad_rows: int  # among those read, as is all down to `groups`
    bad_row_causes: list[BadRows]
    repeated_ids: int
    prompt_tokens: Lengths | None
    histogram: list[Bin]
    groups: Groups
    memory: Memory
    estimate: Estimate | None
    warnings: list[str]


def make_plan(spec: JobSpec, sample: int | None, gpu: str, earlier: str | None) -> Plan:
    """`sample` is the most rows to read, or None for all."""
    warnings: list[str] = []

    def emit(event: str, level: str = "info", **fields: Any) -> None:
        warnings.extend([fields["message"]] if "message" in fields else [])

    gpu, gpu_bytes = _gpu(gpu)
    run = Run(spec, new_id(), emit, Stop(), 0)
    output = OutputFolder(run.stores.at(spec.output))
    timed = OutputFolder(run.stores.at(earlier)) if earlier else output
    if not (speed := latest_speed(timed)) and earlier:
        raise BadJobError(f"{timed.place} holds no run that has answered rows, so it has no speed to estimate from")
    work = Work(run, output, Ledger(output, read_only=True))
    warn_of_surprises(work, emit)

    census, repeats = Census(), RepeatedIds()
    dtype = "bfloat16" if work.record.dtype == "auto" else work.record.dtype
    expected = _examine(run, work, dtype, gpu_bytes, census, _items(work, sample, census, repeats))
    if repeated := repeats.find():
        warnings.append(repeated.message)
    rows_left, estimate = sum(task.rows_left for task in work.tasks), None
    if speed:
        hours = rows_left / speed.rows_per_second / 3600
        estimate = Estimate(str(timed.place), round(speed.rows_per_second, 3), float(f"{hours:.4g}"))
        warnings += _differences(timed, work, census)
    shards = [task.shard for task in work.tasks] + [state.shard for state in work.skipped]
    return Plan(
        model=spec.model,
        dtype=dtype,
        engine=expected.engine,
        batch_size=expected.limits.batch_size,
        files=sum(len(work.manifest.files[source].members) or 1 for source in {shard.source for shard in shards}),
        shards=len(shards),
        shards_left=len(work.tasks),
        rows=work.rows,
        rows_left=rows_left,
        rows_read=census.rows,
        sampled=census.rows < sum(task.rows for task in work.tasks),
        bad_rows=census.bad_rows,
        bad_row_causes=census.causes(),
        repeated_ids=repeated.rows if repeated else 0,
        prompt_tokens=census.lengths(),
        histogram=census.histogram(),
        groups=census.groups(),
        memory=_memory(gpu, gpu_bytes, expected, census, rows_left),
        estimate=estimate,
        warnings=warnings,
    )


def _gpu(text: str) -> tuple[str, int]:
    if text.upper() in GPU_GIB:
        return text.upper(), int(GPU_GIB[text.upper()] * 2**30)
    with suppress(ValueError):
        if 0 < (gib := float(text)) < 10**5:
            return f"{gib:g} GiB GPU", int(gib * 2**30)
    raise BadJobError(f"--gpu must be one of {', '.join(GPU_GIB)}, or the GPU's memory in GiB, not {text!r}")


def _examine(run: Run, work: Work, dtype: str, gpu_bytes: int, census: Census, items: Iterator["Item"]) -> "Forecast":
    """Prepares the rows as a run would. Only this needs torch, so a bad input is reported without the wait for it."""
    import torch

    from shardgen.engine.forecast import forecast
    from shardgen.models.loading import ModelName, load_meta_model, silence_progress_bars
    from shardgen.prepare.preparer import Preparer
    from shardgen.prepare.trials import trial_requests
    from shardgen.runner.feed import Feed, preparing_threads
    from shardgen.runner.inference import window_rows
    from shardgen.runner.wishes import check_drafter, rules_of, wishes_of

    silence_progress_bars()
    spec = run.spec
    name = ModelName(spec.model, work.record.commit or spec.revision, spec.trust_remote_code)
    meta_model = load_meta_model(name, getattr(torch, dtype))
    check_drafter(spec, meta_model)
    rules_of(spec, meta_model)
    trial_requests(meta_model, spec, run.stores)
    if getattr(meta_model.model.config, "quantization_config", None):
        run.emit("quantized", message=f"the model is quantized, and its weights are counted as if they were {dtype}")
    sized_for = partial(forecast, meta_model, wishes_of(spec, meta_model), gpu_bytes)
    expected = sized_for()
    visual = {getattr(meta_model.model.config, f"{kind}_token_id", None) for kind in ("image", "video")}
    census.begin(expected.limits, window_rows(expected.limits.batch_size), expected.engine == "continuous", visual)
    prepare = Preparer(meta_model, spec, run.stores).outcome
    with closing(Feed(items, prepare, window_rows(1), WINDOW_BYTES, preparing_threads(spec))) as feed:
        while True:
            if window := feed.take(POLL_S):
                census.add(window.requests, window.refused)
                if window.error:
                    raise window.error
                if window.last:
                    return sized_for(list(census.at_limit.elements()))


def _items(work: Work, sample: int | None, census: Census, repeats: RepeatedIds) -> Iterator["Item"]:
    from shardgen.runner.feed import Item

    reader = RowReader()
    for task, start, stop in stretches(work.tasks, sample):
        for first, batch in reader.read(task.file, start, stop):
            repeats.add(side := input_side(batch, first, task.file, work.columns, work.schema)[0])
            places = zip(side["source"].to_pylist(), side["row"].to_pylist(), strict=True)
            requests = requests_in(batch, range(batch.num_rows), task.file, work.columns)
            for place, request in zip(places, requests, strict=True):
                yield Item(census.expect(*place), request)


def stretches(tasks: Sequence[Task], sample: int | None) -> Iterator[tuple[Task, int, int]]:
    """Ranges of the tasks' sources, which are spread evenly over the job and have `sample` rows together."""
    total = sum(task.rows for task in tasks)
    wanted = min(total, sample or total)
    count = 1 if wanted == total else min(STRETCHES, wanted)
    ranges = []
    for number in range(count):
        skipped = (total - wanted) * (2 * number + 1) // (2 * count)
        ranges.append((skipped + wanted * number // count, skipped + wanted * (number + 1) // count))
    offset = 0  # of the task's first row in the job
    for task in tasks:
        for start, stop in ranges:
            if (low := max(0, start - offset)) < (high := min(task.rows, stop - offset)):
                yield task, task.shard.start + low, task.shard.start + high
        offset += task.rows


def _memory(gpu: str, gpu_bytes: int, expected: "Forecast", census: Census, rows: int) -> Memory:
    total = sum(expected.cache_bytes_for(tokens) * count for tokens, count in census.at_limit.items())
    needed = math.ceil(total / max(1, census.at_limit.total()) * min(rows, expected.limits.batch_size))
    largest = expected.cache_bytes_for(max(census.at_limit)) if census.at_limit else 0
    sizes = expected.weights_bytes, expected.working_bytes, expected.cache_bytes
    return Memory(gpu, gpu_bytes, *sizes, needed, largest, fits=expected.cache_bytes >= max(1, largest))


def _differences(earlier: OutputFolder, work: Work, census: Census) -> Iterator[str]:
    """Why the earlier run's speed may not carry over."""
    if (job := Manifest.read(earlier).job) and (job.model_files or job.model) != (
        work.record.model_files or work.record.model
    ):
        yield f"the estimate is from a run of another model, {job.model}"
    with suppress(BadJobError):
        files = earlier.results()[:STRETCHES]
        lengths = [
            n for file in files for _, rows in read_batches(*file, ["prompt_tokens"]) for n in rows[0].to_pylist() if n
        ]
        if lengths and (own := census.lengths()):
            mean = sum(lengths) / len(lengths)
            if not 1 / SIMILAR_RATIO < own.mean / mean < SIMILAR_RATIO:
                yield f"the estimate is from prompts of {mean:.0f} tokens on average, and these have {own.mean:.0f}"
