"""Every event, as a type. `make docs` writes events.schema.json and docs/reference/events.md from these."""

import json
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from shardgen.causes import Cause
from shardgen.types.answer import Status

Counts = dict[Status, int]
Stage = Literal["vision", "prefill", "decode", "generate"]


class Event(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    utc: str
    level: Literal["info", "warning", "error"]
    run_id: str
    worker: int
    shortened: bool = False


class _Remark(Event):
    message: str


class _AboutFiles(_Remark):
    files: int


class _AboutSource(_Remark):
    source: str


class _AboutShard(Event):
    shard: int
    source: str
    rows: int


class JobStart(Event):
    """The run has found its work, and `shards` and `rows` are this worker's share of it."""

    settings: dict[str, Any]
    shards: int
    rows: int
    columns_used: list[str]
    """The input columns that go into requests."""
    columns_carried: list[str]
    """The input columns that go only into the results."""


class KernelCheck(Event):
    """The machine and its fast kernels have been checked."""

    device: str
    device_name: str | None
    threads: int
    versions: dict[str, str | None]
    fast_kernels: Literal["ready", "missing", "not required"]
    kernels: list[str]
    checks: list[dict[str, Any]]


class ModelLoaded(Event):
    """The model is loaded and warmed up."""

    engine: Literal["continuous", "padded"]
    model: str
    revision: str | None
    device: str
    dtype: str
    context_length: int | None
    batch_size: int
    """The most rows that can be in flight, if they are short."""
    max_padded_tokens: int
    cache_tokens: int
    draft_tokens: int
    kernels: dict[str, str]
    canary_error: float | None = None
    """How far the logits were from transformers' own in the start-up test."""
    elapsed_s: float


class EndpointReady(Event):
    """The server of `--endpoint` has answered a trial request. It takes the place of `model_loaded`."""

    endpoint: str
    model: str
    elapsed_s: float


class EndpointRetry(_Remark):
    """The server is down or overloaded, so requests are sent again. This comes at most once in ten seconds."""

    concurrency: int
    pause_s: float


class CacheResized(Event):
    """Memory was divided again to suit the lengths of the job's rows, and `batch_size` of them fit now."""

    batch_size: int
    cache_tokens: int
    elapsed_s: float


class ShardStart(_AboutShard):
    """Work on a shard has begun, with `rows` left to do."""

    first_row: int


class ShardSkipped(ShardStart):
    """A shard needs no work in this run."""


class Checkpoint(_AboutShard):
    """A checkpoint has durably saved `rows` more rows."""

    parts: int
    """Pages and stretches that it has saved of rows that are not finished."""
    counts: Counts


class ShardEnd(ShardStart):
    """A shard's result file is durably saved."""

    partial: bool
    counts: Counts
    file: str
    elapsed_s: float


class GenerationEnd(Event):
    """All the rows of a group that started together have ended."""

    batch_size: int
    padded_batch_size: int
    input_width: int
    output_limit: int
    generated_tokens: list[int]
    elapsed_s: float


class OomSplit(Event):
    """A batch ran out of memory, and is tried again in smaller parts."""

    batch_size: int
    stage: Stage


class ErrorSplit(OomSplit):
    """A batch raised an exception, and is split to find the row that caused it."""

    error: str


class RowFailed(Event):
    """A row ended as `invalid`, `oom` or `error`."""

    shard: int
    source: str
    row: int
    status: Status
    cause: Cause
    error: str


class CauseCount(BaseModel):
    count: int
    example: str


class FloodSummary(Event):
    """This stands for `count` events of one kind that the rate limit left out."""

    of: str
    count: int
    causes: list[CauseCount]


class _Reuse(Event):
    drafted_tokens: int
    accepted_tokens: int
    reused_prompt_tokens: int
    reused_images: int
    reused_answers: int
    """Repeated requests that got an earlier answer. They are in no `generation_end`."""


class Progress(_Reuse):
    """A worker reports its state every 10 seconds, also during a long step."""

    phase: Literal["loading", "generating"]
    rows_done: int
    """Like `rows_left` and `seconds_left`, this covers the command's share of the job."""
    rows_left: int
    rows_unsaved: int
    """This worker's finished rows that are in no checkpoint yet."""
    parts_done: int
    """Like `parts_left`, this counts the pages and stretches of the rows that this worker has split so far."""
    parts_left: int
    seconds_left: float | None
    rows_per_second: float | None
    """Like `tokens_per_second` and `input_wait_share`, an average since the model loaded, and null until then."""
    tokens_per_second: float | None
    input_wait_share: float | None
    recent_tokens_per_second: float | None
    """Like `recent_input_wait_share`, an average over the last 30 seconds."""
    recent_input_wait_share: float | None
    bottleneck: Literal["model", "input"] | None
    """`input` if the model waited for more than a fifth of those 30 seconds, and otherwise `model`."""
    stalled_s: float
    """Seconds since the last step, token or row. Waiting for a download, or for a row to be split, does not count."""
    new_rows: int
    """Like `new_failed` and `new_truncated`, a count since the previous `progress` event."""
    new_failed: int
    new_truncated: int
    slow_fallback: bool
    """Whether the job has fallen back to a slower engine or kernel."""
    memory_bytes: int
    gpu_memory_bytes: int | None


class JobEnd(_Reuse):
    """The run has ended, and this is always its last event."""

    exit_code: int
    error: str | None
    counts: Counts
    """Rows by status, including earlier runs. The other numbers cover only this run."""
    rows_generated: int
    parts_generated: int
    prompt_tokens: int
    completion_tokens: int
    generation_s: float
    """Seconds from the model being loaded to the last result being written."""


class WorkerEnd(Event):
    """One of the workers of `--workers` or `--ray` has ended."""

    exit_code: int
    error: str | None
    restarting: bool


class WorkerDied(_Remark):
    """The worker crashed or hung with `rows` in flight, and is started again."""

    cause: str
    rows: int


class ComparingInputs(Event):
    """Finished input is being read for comparison, because its size or time has changed."""

    source: str


class WaitingForListing(Event):
    """Another worker is listing the input, and this one waits for that."""


class ListingJoined(Event):
    """This worker uses a listing that another began `age_s` ago. Files that came since are found by the next run."""

    age_s: float


class IdleWorkers(_Remark):
    """There are fewer shards to do than workers."""

    shards: int
    workers: int


class StoreRetry(Event):
    """A store or a mount failed, and is tried again after a pause."""

    location: str
    error: str
    pause_s: float


class EngineFallback(_Remark):
    """The continuous engine cannot run this model here, so the slower padded engine does."""

    engine: str
    reason: str


class SlowKernels(_Remark):
    """An operation runs on a slower path than it should."""

    kernel: str


class KernelRejected(_Remark):
    """A candidate kernel failed its trial at start-up, and is not used."""

    operation: str
    kernel: str


class LibraryWarning(_Remark):
    """Another library gave a warning, and each kind is reported once."""

    library: str


class ManyTruncated(_Remark):
    """More than a tenth of the rows are `truncated`."""

    truncated: int
    rows: int


class RepeatedIds(_Remark):
    """Some of the rows that this run read repeat an id."""

    rows: int


class NewInput(_Remark):
    """New input files have added shards to a job that several workers share."""

    shards: int


class ColumnsLeftOut(_AboutSource):
    """An input file has columns that the job's results lack, so they are not carried."""

    columns: list[str]


class NoChatTemplate(_Remark):
    """The model has no chat template, so it gets the prompts as they are."""


class PreparingInThreads(_Remark):
    """Helper processes could not be used, so media is prepared in threads, which slows the model."""


class SettingsWithoutEffect(_Remark):
    """Some of the given settings have no effect on this job."""


class DamagedInput(_AboutSource):
    """A tar is cut off or damaged, and only the rows before the damage are answered."""


class InputRemark(_AboutSource):
    """Something in an input file was guessed, left out or replaced by a flag."""


class ResultsWithoutInput(_AboutFiles):
    """Result files are kept although their input is not part of this run."""


class DamagedFiles(_AboutFiles):
    """Result files or checkpoints are damaged, so their rows are done again."""


class ForeignFiles(_AboutFiles):
    """The output folder holds files that are not from this job."""


class FilesPassedOver(_AboutFiles):
    """An input folder holds files that the job does not read."""


class Overwriting(_AboutFiles):
    """Outdated results have been deleted."""


def _named_types() -> dict[str, type[Event]]:
    classes = {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, Event)}
    return {
        re.sub("(?<=.)([A-Z])", r"_\1", name).lower(): kind
        for name, kind in classes.items()
        if name[0] != "_" and kind is not Event
    }


TYPES = _named_types()


def json_schema() -> dict[str, Any]:
    """Later releases may add events and fields."""
    definitions: dict[str, Any] = {}
    for name, kind in TYPES.items():
        schema = kind.model_json_schema()
        definitions |= schema.pop("$defs", {})
        fields = {
            field: {key: value for key, value in definition.items() if key != "title"}
            for field, definition in schema["properties"].items()
        }
        definitions[name] = schema | {
            "title": name,
            "properties": {"event": {"const": name}, **fields},
            "required": ["event", *schema["required"]],
        }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A shardgen event",
        "oneOf": [{"$ref": f"#/$defs/{name}"} for name in TYPES],
        "$defs": definitions,
    }


def schema_text() -> str:
    """A line for each event."""
    schema = json_schema()
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(definition)}" for name, definition in schema.pop("$defs").items()
    )
    return f'{json.dumps(schema)[:-1]},\n"$defs": {{\n{lines}\n}}}}\n'


if __name__ == "__main__":
    print(schema_text(), end="")
