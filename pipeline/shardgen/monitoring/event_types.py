"""Every event, as a type. `make schema` writes events.schema.json from these."""

import json
import re
from typing import Any, Literal

from pydantic import BaseModel

from shardgen.causes import Cause
from shardgen.records import Status

Counts = dict[Status, int]
Stage = Literal["vision", "prefill", "decode", "generate"]


class Event(BaseModel):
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


class ColumnsLeftOut(_AboutSource):
    columns: list[str]


class _AboutShard(Event):
    shard: int
    source: str
    rows: int


class JobStart(Event):
    """`shards` and `rows` are this worker's share."""

    settings: dict[str, Any]
    shards: int
    rows: int
    columns_used: list[str]
    columns_carried: list[str]


class KernelCheck(Event):
    device: str
    device_name: str | None
    threads: int
    versions: dict[str, str | None]
    fast_kernels: Literal["ready", "missing", "not required"]
    kernels: list[str]
    checks: list[dict[str, Any]]


class ModelLoaded(Event):
    engine: Literal["continuous", "padded"]
    model: str
    revision: str | None
    device: str
    dtype: str
    context_length: int | None
    batch_size: int
    max_padded_tokens: int
    cache_tokens: int
    draft_tokens: int
    kernels: dict[str, str]
    canary_error: float | None = None
    elapsed_s: float


class CacheResized(Event):
    """Memory was divided anew, for the lengths of the job's rows. `batch_size` of them fit now."""

    batch_size: int
    cache_tokens: int
    elapsed_s: float


class ShardStart(_AboutShard):
    first_row: int


class ShardSkipped(ShardStart):
    pass


class Checkpoint(_AboutShard):
    """The rows that it adds are durable."""

    counts: Counts


class ShardEnd(ShardStart):
    """The result file is durable."""

    partial: bool
    counts: Counts
    file: str
    elapsed_s: float


class GenerationEnd(Event):
    """A group's last row has ended."""

    batch_size: int
    padded_batch_size: int
    input_width: int
    output_limit: int
    generated_tokens: list[int]
    elapsed_s: float


class OomSplit(Event):
    batch_size: int
    stage: Stage


class ErrorSplit(OomSplit):
    error: str


class RowFailed(Event):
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
    """Stands for `count` events of one kind that were left out."""

    of: str
    count: int
    causes: list[CauseCount]


class _Reuse(Event):
    drafted_tokens: int
    accepted_tokens: int
    reused_prompt_tokens: int
    reused_images: int
    reused_answers: int


class Progress(_Reuse):
    """Speeds and shares are null while the model loads. The `recent_` ones are over the last half minute."""

    phase: Literal["loading", "generating"]
    rows_done: int
    rows_left: int
    rows_unsaved: int
    seconds_left: float | None
    rows_per_second: float | None
    tokens_per_second: float | None
    input_wait_share: float | None
    recent_tokens_per_second: float | None
    recent_input_wait_share: float | None
    bottleneck: Literal["model", "input"] | None
    stalled_s: float
    new_rows: int
    new_failed: int
    new_truncated: int
    slow_fallback: bool
    memory_bytes: int
    gpu_memory_bytes: int | None


class JobEnd(_Reuse):
    """Always last."""

    exit_code: int
    error: str | None
    counts: Counts
    rows_generated: int
    prompt_tokens: int
    completion_tokens: int
    generation_s: float


class WorkerEnd(Event):
    """One of the workers of --workers or --ray has ended."""

    exit_code: int
    error: str | None
    restarting: bool


class WorkerDied(_Remark):
    cause: str
    rows: int


class ComparingInputs(Event):
    source: str


class StoreRetry(Event):
    location: str
    error: str
    pause_s: float


class EngineFallback(_Remark):
    engine: str
    reason: str


class SlowKernels(_Remark):
    kernel: str


class KernelRejected(_Remark):
    """A candidate failed its trial at start-up."""

    operation: str
    kernel: str


class LibraryWarning(_Remark):
    library: str


class ManyTruncated(_Remark):
    truncated: int
    rows: int


class RepeatedIds(_Remark):
    rows: int


class NewInput(_Remark):
    shards: int


def _named_types() -> dict[str, type[Event]]:
    classes = {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, Event)}
    return {
        re.sub("(?<=.)([A-Z])", r"_\1", name).lower(): kind
        for name, kind in classes.items()
        if name[0] != "_" and kind is not Event
    }


TYPES: dict[str, type[Event]] = {
    **_named_types(),
    **dict.fromkeys(("no_chat_template", "preparing_in_threads", "settings_without_effect"), _Remark),
    **dict.fromkeys(("damaged_input", "input_remark"), _AboutSource),
    **dict.fromkeys(
        ("results_without_input", "damaged_files", "foreign_files", "files_passed_over", "overwriting"), _AboutFiles
    ),
}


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
