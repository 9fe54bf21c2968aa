"""`shardgen plan`: what a run would do and cost. No weight is loaded, and nothing is written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from shardgen.errors import BadJobError
from shardgen.inputs.files import RowReader
from shardgen.inputs.readers.base import Batches
from shardgen.inputs.readers.tar import DamagedTarError
from shardgen.inputs.repeated_ids import RepeatedIds
from shardgen.inputs.rows import Row, rows_in
from shardgen.job.announce import column_uses, emit_warnings
from shardgen.job.cancellation import Cancellation
from shardgen.job.context import RunContext, WorkerConfig, new_run_id
from shardgen.job.tasks import Task, Work
from shardgen.media.modalities import MODALITIES
from shardgen.monitoring.library_warnings import warnings_as_events
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.manifest import Manifest
from shardgen.outputs.run_records import latest_speed
from shardgen.outputs.schema import input_columns
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.programs.driver import drive
from shardgen.programs.parts import PartsProgram
from shardgen.programs.steps import StepProgram
from shardgen.settings import JobSpec
from shardgen.tools.plan.cost import Cost, Gpu, Scale, gpu_named, simulated, trial_device, trial_mean
from shardgen.tools.plan.first_request import FirstRequest, describe_request
from shardgen.tools.plan.prompt_stats import BadRows, Bin, Groups, Lengths, PromptStats
from shardgen.types.answer import Failure, verdict_of
from shardgen.types.events import Emit
from shardgen.types.parts import row_key_of
from shardgen.types.prepared import PreparedRequest

if TYPE_CHECKING:
    from shardgen.engine.forecast import Forecast
    from shardgen.engine.roofline import Workload
# Rows to read by default; fewer if they are documents or films, and then so many parts of each.
SAMPLE_ROWS, SAMPLE_ROWS_WITH_PARTS, SAMPLE_PARTS = 1024, 64, 16
# A sample is this many stretches of rows at most, since reaching a row may mean reading its row group.
STRETCHES = 64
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
    rows_estimated: bool  # as they are in tars, which have no count
    bad_rows: int  # this field and those down to `groups` cover only the rows that were read
    bad_row_causes: list[BadRows]
    repeated_ids: int
    prompt_tokens: Lengths | None
    histogram: list[Bin]
    groups: Groups
    memory: Memory
    cost: Cost | None  # None if no row could be made, or the model does not fit
    warnings: list[str]
    first_request: FirstRequest | None  # of those that could be made
    first_requests: list[FirstRequest]  # one for each ask, in the order in which they run
    skipped_rows: int  # of those that were read
    parts: int  # of those too
    parts_read: int
    columns_used: list[str]
    columns_carried: list[str]


class Examined(NamedTuple):
    expected: "Forecast"
    max_rows: int  # in flight, if they are short
    workload: "Workload"
    firsts: list[FirstRequest]


def make_plan(spec: JobSpec, sample: int | None, gpu: str, earlier: str | None, scale: Scale | None = None) -> Plan:
    """`sample` is the most rows to read, 0 for the default, or None for all."""
    warnings: list[str] = []

    def emit(event: str, level: str = "info", **fields: Any) -> None:
        warnings.extend([fields["message"]] if "message" in fields else [])

    if spec.endpoint:
        raise BadJobError(
            "plan sizes a model that shardgen runs itself, so leave out --endpoint. To try a server, run with --limit"
        )
    card = gpu_named(gpu)
    run = RunContext(spec, WorkerConfig(new_run_id()), emit, Cancellation())
    output = OutputFolder(run.stores.at(spec.output))
    timed = OutputFolder(run.stores.at(earlier)) if earlier else output
    if not (speed := latest_speed(timed)) and earlier:
        raise BadJobError(f"{timed.location} holds no run that has answered rows, so it has no speed to estimate from")
    work = Work(run, output, VerificationCache(output, read_only=True))
    emit_warnings(work, emit)

    sample = (SAMPLE_ROWS_WITH_PARTS if work.has_parts else SAMPLE_ROWS) if sample == 0 else sample
    stats, repeats = PromptStats(SAMPLE_PARTS if sample else None), RepeatedIds()
    dtype = "bfloat16" if work.record.dtype == "auto" else work.record.dtype
    with warnings_as_events(emit):
        examined = _examine(run, work, dtype, card, stats, _rows(work, sample, stats, repeats, emit))
    if repeated := repeats.find():
        warnings.append(repeated.message)
    planned = sum(task.rows for task in work.tasks)
    is_sampled, has_tars = planned > (sample or planned), any(task.to_the_end for task in work.tasks)
    correction = 0 if is_sampled else stats.rows - planned  # tars that were read whole are counted now
    rows_left = max(0, work.rows_left + correction)
    if speed:
        warnings += _differences(timed, work, stats)
    expected, memory, cost = (
        examined.expected,
        _memory(card.name, card.bytes, examined.expected, stats, rows_left),
        None,
    )
    rows = scale.rows if scale and scale.rows else rows_left
    if speed and (device := trial_device(timed)):
        basis = f"the {speed.rows_per_second:.4g} rows a second that {timed.location} had on one {device}"
        cost = Cost.of(rows, (1 / speed.rows_per_second,) * 2, scale or Scale(), basis)
    elif examined.workload.loads and expected.cache_bytes:
        row_seconds, basis = _simulate(examined, card, stats, trial_mean(timed, "completion_tokens") if speed else None)
        cost = Cost.of(rows, row_seconds, scale or Scale(), basis)
    if scale and not scale.rows and 0 < len(work.tasks) < (scale.gpus or 1):
        warnings.append(f"only {len(work.tasks)} of the {scale.gpus} GPUs would get a shard; lower --shard-rows")
    shards = [task.shard for task in work.tasks] + [state.shard for state in work.skipped]
    return Plan(
        model=spec.model,
        dtype=dtype,
        engine=expected.engine,
        batch_size=expected.limits.batch_size,
        files=sum(len(work.manifest.files[source].members) or 1 for source in {shard.source for shard in shards}),
        shards=len(shards),
        shards_left=len(work.tasks),
        rows=work.rows + correction,
        rows_left=rows_left,
        rows_read=stats.rows,
        sampled=is_sampled,
        rows_estimated=is_sampled and has_tars,
        bad_rows=stats.bad_rows,
        bad_row_causes=stats.causes(),
        repeated_ids=repeated.rows if repeated else 0,
        prompt_tokens=stats.lengths(),
        histogram=stats.histogram(),
        groups=stats.groups(),
        memory=memory,
        cost=cost,
        warnings=list(dict.fromkeys(warnings)),
        first_request=next(iter(examined.firsts), None),
        first_requests=examined.firsts,
        skipped_rows=stats.skipped_rows,
        parts=stats.parts,
        parts_read=stats.parts_read,
        **column_uses(work),
    )


def _simulate(
    examined: Examined, gpu: Gpu, stats: PromptStats, trial_tokens: float | None
) -> tuple[tuple[float, float], str]:
    from shardgen.engine.roofline import Speed

    expected, max_rows, workload, _ = examined
    speed, limits = (
        Speed(gpu.terabytes_a_second * 1e12, gpu.teraflops * 1e12),
        [one.limit for one in workload.loads.elements()],
    )
    share = min(1, trial_tokens * len(limits) / sum(limits)) if trial_tokens and any(limits) else None
    return simulated(
        lambda output_share: workload.seconds(expected, max_rows, speed, output_share) / stats.rows / stats.share_read,
        *(gpu, stats.rows, share, expected.engine == "padded"),
    )


def _examine(run: RunContext, work: Work, dtype: str, card: Gpu, stats: PromptStats, rows: Iterator[Row]) -> Examined:
    """Prepares the rows as a run would. Only this needs torch, so a bad input is reported without the wait for it."""
    from shardgen.engine.forecast import forecast
    from shardgen.engine.roofline import Workload
    from shardgen.job.startup import check_token_limit
    from shardgen.llm.config import engine_config, load_shapes
    from shardgen.llm.llm import window_rows
    from shardgen.llm.preparation import Preparation
    from shardgen.llm.remarks import warn_of_settings
    from shardgen.models.loading import silence_progress_bars
    from shardgen.prepare.warmup import warmup_requests
    from shardgen.tools.plan.dry_run import DryRun

    silence_progress_bars()
    spec = run.spec
    settings = work.settings.model_copy(update={"dtype": dtype})
    meta_model = load_shapes(spec.model, settings, run.stores, card.has_fp8)
    check_token_limit(meta_model.context_length, work)  # this and the next three raise as in a run
    preparation = Preparation(meta_model, settings, run.stores)
    for params in work.precedence.defaults.values():
        preparation.sampling(params)
    warmup_requests(preparation.preparer, next(iter(work.precedence.defaults.values())))
    if getattr(meta_model.model.config, "quantization_config", None):
        run.emit("quantized", message=f"the model is quantized, and its weights are counted as if they were {dtype}")
    if spec.quantize and not card.has_fp8:
        run.emit("quantized", message=f"the {card.name} cannot multiply in FP8, so --quantize would gain nothing")
    config = replace(engine_config(spec, meta_model), drafter=None if spec.drafter == "none" else spec.drafter)
    sized_for = partial(forecast, meta_model, config, card.bytes)
    expected = sized_for()
    warn_of_settings(settings, bool(preparation.preparer.template), expected.engine, run.emit, work.rows_sample)
    if expected.fallback:
        run.emit("engine_fallback", message=expected.fallback)
    visual = {getattr(meta_model.model.config, f"{kind}_token_id", None) for kind in MODALITIES}
    stats.begin(expected.limits, window_rows(expected.limits.batch_size), expected.engine == "continuous", visual)
    workload = Workload(meta_model, expected.engine == "continuous")

    def count(requests: list[PreparedRequest]) -> None:
        stats.add(requests)
        for index, request in enumerate(requests):
            workload.add(request, expected.pictures_of(request), is_same_row=index > 0)

    graph, dry_run, firsts = work.columns.graph, DryRun(preparation, count), dict[str, FirstRequest]()
    if graph.may_redraw or any(step.after for step in graph.in_order):
        run.emit("steps", message="the counts take each step once, and leave out the earlier answers in its prompt")
    steps = StepProgram(graph, work.precedence, preparation.preparer.takes_media, is_dry=True)
    program = PartsProgram(steps, settings, work.has_parts, stats.add_split, most_parts=stats.most_parts)
    for finished in drive(dry_run, program, rows):
        for name, (key, request, prepared) in list(dry_run.firsts.items()):
            if row_key_of(key) == finished.key:
                firsts[name] = describe_request(*stats.place_of(finished.key), request, prepared, meta_model.tokenizer)
        stats.finish(finished.key, verdict_of(finished.answers))
    first = [firsts[step.name] for step in graph.in_order if step.name in firsts]
    return Examined(sized_for(list(stats.at_limit.elements())), expected.limits.batch_size, workload, first)


def _rows(work: Work, sample: int | None, stats: PromptStats, repeats: RepeatedIds, emit: Emit) -> Iterator[Row]:
    reader = RowReader()
    for task, start, stop in _merged_for_tars(stretches(work.tasks, sample)):
        for first, batch in _up_to_damage(reader.read(task.file, start, stop), emit):
            input_values, unfit = input_columns(batch, first, task.file, work.columns, work.schema)
            repeats.add(input_values)
            places = zip(input_values["source"].to_pylist(), input_values["row"].to_pylist(), strict=True)
            rows = rows_in(batch, range(batch.num_rows), task.file, work.columns, stats.rows)
            for index, (place, row) in enumerate(zip(places, rows, strict=True)):
                stats.expect(*place)
                row.id = input_values["id"][index].as_py() if work.columns.samples else None
                yield replace(row, content=Failure.of(unfit[index])) if index in unfit else row


def _merged_for_tars(found: Iterator[tuple[Task, int, int]]) -> Iterator[tuple[Task, int, int]]:
    """Reaching a tar's row means reading all before it, so as many are taken from its start."""
    for _, group in groupby(found, lambda stretch: stretch[0].shard.number):
        task = (own := list(group))[0][0]
        rows = sum(stop - start for _, start, stop in own)
        yield from own if task.shard.is_counted else [(task, 0, task.stop if rows == task.rows else rows)]


def _up_to_damage(batches: Batches, emit: Emit) -> Batches:
    try:
        yield from batches
    except DamagedTarError as error:
        emit("damaged_input", message=str(error))


def stretches(tasks: Sequence[Task], sample: int | None) -> Iterator[tuple[Task, int, int]]:
    """Ranges of the tasks' sources, which are spread evenly over the job and have `sample` rows together."""
    total = sum(task.rows for task in tasks)
    wanted = min(total, sample or total)
    count = 1 if wanted == total else min(STRETCHES, wanted)
    ranges = []
    for number in range(count):
        skipped = (total - wanted) * (2 * number + 1) // (2 * count) if number else 0  # the first row is shown
        ranges.append((skipped + wanted * number // count, skipped + wanted * (number + 1) // count))
    offset = 0  # of the task's first row in the job
    for task in tasks:
        for start, stop in ranges:
            if (low := max(0, start - offset)) < (high := min(task.rows, stop - offset)):
                yield task, task.shard.start + low, task.shard.start + high
        offset += task.rows


def _memory(gpu: str, gpu_bytes: int, expected: "Forecast", stats: PromptStats, rows: int) -> Memory:
    total = sum(expected.cache_bytes_for(tokens) * count for tokens, count in stats.at_limit.items())
    needed = math.ceil(total / max(1, stats.at_limit.total()) * min(rows, expected.limits.batch_size))
    largest = expected.cache_bytes_for(max(stats.at_limit)) if stats.at_limit else 0
    sizes = expected.weights_bytes, expected.working_bytes, expected.cache_bytes
    return Memory(gpu, gpu_bytes, *sizes, needed, largest, fits=expected.cache_bytes >= max(1, largest))


def _differences(earlier: OutputFolder, work: Work, stats: PromptStats) -> Iterator[str]:
    """Why the earlier run's speed may not carry over."""
    if (job := Manifest.read(earlier).job) and (job.model_files or job.model) != (
        work.record.model_files or work.record.model
    ):
        yield f"the estimate is from a run of another model, {job.model}"
    mean, planned = trial_mean(earlier, "prompt_tokens"), stats.lengths()
    if mean and planned and not 1 / SIMILAR_RATIO < planned.mean / mean < SIMILAR_RATIO:
        yield f"the estimate is from prompts of {mean:.0f} tokens on average, and these have {planned.mean:.0f}"
