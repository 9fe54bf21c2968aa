"""The settings of a job and of a `Generator`, beside the generation settings in `types/params.py`."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from shardgen.errors import BadJobError, suggestion
from shardgen.types.fields import MAIN, Settings, explain, flag, setting, validate
from shardgen.types.media import MAX_FRAMES
from shardgen.types.params import CHECKS, FORM, MAX_TOKENS, PROMPT, SAMPLING, GenerationParams
from shardgen.values import (
    Asks,
    Device,
    Encoding,
    Endpoint,
    Extension,
    HeaderValue,
    Host,
    Lines,
    NotEmpty,
    Options,
    Pages,
    PathText,
    Range,
    Repeatable,
    Splitting,
    Text,
    WorkerCount,
)

# A `generation_end` event lists a count for each row, and has to stay under 16 KiB.
MAX_BATCH_SIZE = 2048
# Sections of `--help`.
INPUT, COLUMNS, DOWNLOADS, MODEL, MEDIA, SPEED = "Input and results", "Columns", "Downloads", "Model", "Media", "Speed"
PADDING, SAVING, WORKERS = "Shape padding, for the padded engine", "Saving and resuming", "Many workers"
PARTS, FAILURES, MONITORING = "Documents, scenes and sound", "Failures", "Monitoring"
SERVER = "A server in place of the model"
GROUPS = (
    MAIN,
    INPUT,
    COLUMNS,
    DOWNLOADS,
    PROMPT,
    SAMPLING,
    FORM,
    CHECKS,
    MODEL,
    SERVER,
    MEDIA,
    PARTS,
    SPEED,
    PADDING,
    SAVING,
    WORKERS,
    FAILURES,
    MONITORING,
)
KEY_VARIABLE = "SHARDGEN_API_KEY"
# What a server cannot be told. Some take more keys, but others ignore those without a word.
NOT_IN_PROTOCOL = (
    *("top_k", "min_p", "repetition_penalty", "stop_loops", "choice", "thinking", "template_option", "answer_prefix"),
    *("token_ids", "processor_option"),
)
# By each limit, the processor options that set the size in its place.
_FOR_BOTH = ("size", "do_resize", "crop_size", "min_pixels", "max_pixels", "max_image_size", "max_soft_tokens")
_FOR_TILES = ("min_patches", "max_patches", "max_num_patches", "max_tiles", "image_grid_pinpoints")
SIZE_OPTIONS = {
    "max_image_tokens": (*_FOR_BOTH, *_FOR_TILES, "max_image_tokens"),
    "max_video_tokens": (*_FOR_BOTH, "max_video_tokens"),
}


class DeviceSettings(Settings):
    device: Device = setting(
        "auto", MODEL, "cpu, cuda, cuda:N, or cuda:all to spread the model; auto uses a GPU if there is one."
    )


class GeneratorSettings(DeviceSettings, GenerationParams):
    """How requests are answered, wherever they come from."""

    media_root: Annotated[tuple[PathText, ...], Repeatable] = setting(
        (), INPUT, "A folder that rows' media paths may reach.", "repeatable", metavar="FOLDER"
    )
    allow_host: Annotated[tuple[Host, ...], Repeatable] = setting(
        (),
        DOWNLOADS,
        "Fetch rows' http(s) media from this host; * matches any public one.",
        "repeatable",
        metavar="HOST",
    )
    fetch_concurrency: Annotated[int, Range(int, 1, 4096)] = setting(64, DOWNLOADS, "Downloads at once.")
    fetch_per_host: Annotated[int | None, Range(int, 1, 4096)] = setting(
        None, DOWNLOADS, "Downloads at once from one host. Default: three quarters of --fetch-concurrency."
    )
    fetch_timeout: Annotated[float, Range(float, 0.001, 86400)] = setting(
        30, DOWNLOADS, "Seconds for the whole download of an image. Other media gets ten times as long."
    )
    fetch_retries: Annotated[int, Range(int, 0, 100)] = setting(
        2, DOWNLOADS, "Further tries of a download after a lost connection, a 429 or a 5xx."
    )
    user_agent: HeaderValue = setting("shardgen", DOWNLOADS, "The User-Agent header of downloads.")
    ignore_robots: bool = setting(False, DOWNLOADS, "Download media that its X-Robots-Tag keeps from AI use.")
    ignore_option: Annotated[tuple[Text, ...], Repeatable] = setting(
        (),
        PROMPT,
        "An option of OpenAI requests, or a key of messages, that is not part of the request.",
        "repeatable",
        "answers",
        metavar="NAME",
    )

    trust_remote_code: bool = setting(False, MODEL, "Run the Python code that comes with the model.", "answers")
    revision: Text | None = setting(None, MODEL, "Branch, tag or commit of a hub model.")
    adapter: PathText | None = setting(
        None, MODEL, "Hub name or folder of a PEFT LoRA, merged at load.", "answers", metavar="NAME"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", MODEL, "auto is bfloat16 on CUDA and float32 on a CPU."
    )
    quantize: Literal["fp8"] | None = setting(
        None,
        MODEL,
        "Quantize the text model's weights at load. An FP8 checkpoint needs no flag.",
        "answers",
        metavar="fp8",
    )
    processor_option: Options = setting(
        {},
        MEDIA,
        "Option for the model's image or video processor, with a JSON value.",
        "repeatable",
        "answers",
        metavar="KEY=VALUE",
    )
    max_image_tokens: Annotated[int, Range(int, 0, MAX_TOKENS)] = setting(
        1280, MEDIA, "Shrink a picture to at most this many tokens; 0 leaves it to the processor.", "answers"
    )
    max_video_tokens: Annotated[int, Range(int, 0, MAX_TOKENS)] = setting(
        16384, MEDIA, "Shrink a clip to at most this many tokens; 0 leaves it to the processor.", "answers"
    )
    fps: Annotated[float | None, Range(float, 0.001, 1000)] = setting(
        None, MEDIA, "Frames sampled per second of video. Default: the processor's own, else 1.", "answers"
    )
    max_frames: Annotated[int | None, Range(int, 1, MAX_FRAMES)] = setting(
        None, MEDIA, "Maximum frames per video. Default: the processor's own, else 32.", "answers"
    )

    pages: Pages = setting(
        None, PARTS, "Ask only about these pages of each document, as in 1-3,7,10-.", "answers", metavar="PAGES"
    )
    split: Splitting = setting(
        None,
        PARTS,
        "Ask about each scene of a clip, or each stretch of so many seconds of a clip or a recording.",
        "answers",
        metavar="scenes|SECONDS",
    )
    min_scene: Annotated[float, Range(float, 0, 86400)] = setting(
        2, PARTS, "A scene of fewer seconds is joined to its neighbour.", "answers"
    )
    max_scene: Annotated[float, Range(float, 0.1, 86400)] = setting(
        60, PARTS, "A scene of more seconds is cut into several parts.", "answers"
    )
    sound: bool = setting(False, PARTS, "Give the model each clip's own sound too.", "answers")

    engine: Literal["auto", "continuous", "padded"] = setting(
        "auto", SPEED, "auto uses continuous for the supported model families, and padded for the rest."
    )
    batch_size: Annotated[int | None, Range(int, 1, MAX_BATCH_SIZE)] = setting(
        None, SPEED, "Maximum rows in flight. Default: from free memory."
    )
    max_padded_tokens: Annotated[int, Range(int, 1, MAX_TOKENS)] = setting(
        16384, SPEED, "Token budget of one step, and of one group as rows times longest prompt."
    )
    max_padding_ratio: Annotated[float, Range(float, 1)] = setting(
        1.25, SPEED, "Highest ratio of longest to shortest prompt in one group."
    )
    padding_multiple: Annotated[int, Range(int, 1, MAX_TOKENS)] = setting(
        1, PADDING, "Pad a group's width to a multiple of this."
    )
    minimum_width: Annotated[int, Range(int, 0, MAX_TOKENS)] = setting(
        0, PADDING, "Pad a group's width to at least this."
    )
    pad_batch_power2: bool = setting(False, PADDING, "Pad a group's rows to a power of two.")
    fixed_batch_size: Annotated[int | None, Range(int, 1, MAX_BATCH_SIZE)] = setting(
        None, PADDING, "Close every group at this many rows, and pad smaller ones up to it."
    )

    drafter: PathText = setting(
        "none", SPEED, "For speculative decoding: none, ngram, mtp, or a Gemma 4 assistant's name.", metavar="NAME"
    )
    draft_tokens: Annotated[int | None, Range(int, 1, 64)] = setting(
        None,
        SPEED,
        "Maximum draft tokens per row and step. Default: the assistant's own, else 6; 8 for ngram, 3 for mtp.",
    )
    require_fast_kernels: bool = setting(False, SPEED, "Exit 3 if the model would run on a slow path.")

    @property
    def asks(self) -> dict[str, Mapping[str, Any]]:
        """By name, the generation settings that each answer has of its own. Without asks there is one, named ""."""
        return {"": {}}

    @property
    def params_by_ask(self) -> dict[str, GenerationParams]:
        return {name: GenerationParams(**self.merged(ask)) for name, ask in self.asks.items()}

    @property
    def draws(self) -> bool:
        """Whether any answer may be sampled, apart from those of rows with a temperature of their own."""
        return any(params.temperature or params.may_redraw for params in (self, *self.params_by_ask.values()))

    @property
    def replaced_limits(self) -> dict[str, str]:
        """The token limits for media that a processor option replaces, each with that option."""
        return {limit: one for limit, names in SIZE_OPTIONS.items() for one in self.processor_option if one in names}

    @model_validator(mode="after")
    def _check_scenes(self) -> Self:
        for name in ("min_scene", "max_scene"):
            if self.split != "scenes" and getattr(self, name) != GeneratorSettings.model_fields[name].default:
                raise ValueError(f"{name} needs split (--split) to be scenes")
        if self.min_scene > self.max_scene:
            raise ValueError(f"min_scene (--min-scene), {self.min_scene:g}, must not be above max_scene")
        return self

    @model_validator(mode="after")
    def _check_drafter(self) -> Self:
        if self.drafter != "none" and self.engine == "padded":
            raise ValueError("a drafter needs the continuous engine, and engine is padded")
        return self

    @model_validator(mode="after")
    def _check_row_padding(self) -> Self:
        if self.fixed_batch_size and self.pad_batch_power2:
            raise ValueError("fixed_batch_size and pad_batch_power2 both set a group's rows; choose one")
        if self.fixed_batch_size and self.batch_size and self.fixed_batch_size > self.batch_size:
            raise ValueError(
                f"fixed_batch_size must be from 1 to batch_size ({self.batch_size}), not {self.fixed_batch_size}"
            )
        return self


class TableSettings(GeneratorSettings):
    """How a table's rows become requests."""

    token_ids: bool = setting(False, INPUT, "Store the generated token ids.", "answers")
    id_column: Text | None = setting(
        None, COLUMNS, "Column with each row's id. Default: id, if there is one.", "answers"
    )
    prompt_column: Text | None = setting(None, COLUMNS, "Column with each row's prompt. Default: prompt.", "answers")
    prompt_template: Text | None = setting(
        None, PROMPT, "Each row's prompt, with every {column} filled in.", "answers", "private"
    )
    prompt_pool: Lines = setting(
        None,
        PROMPT,
        "File with a prompt template on each line. The seed and a row's id choose its one.",
        "answers",
        "private",
        metavar="FILE",
    )
    where: Text | None = setting(
        None, INPUT, "Skip the rows for which this expression is false.", "answers", metavar="EXPR"
    )
    ask: Asks = setting(
        {},
        PROMPT,
        "A prompt template whose answer goes to the column generated_NAME.",
        "repeatable",
        "answers",
        "private",
        metavar="NAME=TEMPLATE",
    )
    image_column: Text | None = setting(
        None, COLUMNS, "Column with an image or a list of them. Default: image, images.", "answers"
    )
    video_column: Text | None = setting(
        None, COLUMNS, "Column with a video or a list of them. Default: video, videos.", "answers"
    )
    audio_column: Text | None = setting(
        None, COLUMNS, "Column with a sound or a list of them. Default: audio, audios.", "answers"
    )
    document_column: Text | None = setting(
        None, COLUMNS, "Column with a PDF or a TIFF. Default: document, if it holds such files.", "answers"
    )
    start_column: Text | None = setting(
        None, COLUMNS, "Column with the time at which to start a clip. Default: video_start.", "answers"
    )
    end_column: Text | None = setting(
        None, COLUMNS, "Column with the time at which to end a clip. Default: video_end.", "answers"
    )
    segment_column: Text | None = setting(
        None, COLUMNS, "Column with the [start, end] of each row's stretch of its clip.", "answers"
    )
    ignore_column: Annotated[tuple[Text, ...], Repeatable] = setting(
        (),
        COLUMNS,
        "A column that is only carried, and is not part of the request.",
        "repeatable",
        "answers",
        metavar="NAME",
    )

    @property
    def asks(self) -> dict[str, Mapping[str, Any]]:
        settings = GenerationParams.model_fields
        return {name: {key: ask[key] for key in ask if key in settings} for name, ask in self.ask.items()} or {"": {}}

    @field_validator("ask")
    @classmethod
    def _check_each_ask(cls, asks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Also reads the schemas' files, whose content belongs to the job."""
        checked, known = {}, ("prompt_template", *STEP_KEYS, *GenerationParams.model_fields)
        for name, ask in asks.items():
            if key := min(ask.keys() - set(known), default=None):
                raise ValueError(f"{name} has the unknown key {key}{suggestion(key, known)}")
            if ("prompt" in ask) == ("prompt_template" in ask):
                raise ValueError(f"{name} needs either a prompt or a prompt_template")
            try:  # the job may give it the temperature that its `n` needs
                checked[name] = validate(AskSettings, {"temperature": 1} | ask).model_dump(
                    mode="json", include=set(ask)
                )
            except BadJobError as error:
                raise ValueError(f"{name}: {error}") from None
        return checked

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        given = [
            name for name in ("ask", "prompt_pool", "prompt_template", "prompt", "prompt_column") if getattr(self, name)
        ]
        if len(given) > 1 and given[0] != "prompt":
            raise ValueError(f"{given[0]} makes every row's prompt, so {given[1]} would have no effect; choose one")
        if self.segment_column and (self.start_column or self.end_column):
            raise ValueError("segment_column has both times, so start_column and end_column would have no effect")
        for name in ("prompt", "image", "video", "audio", "document", "start", "end", "segment"):
            if (column := getattr(self, f"{name}_column")) in self.ignore_column:
                raise ValueError(f"{name}_column and ignore_column both name {column}; choose one")
        try:
            _ = self.params_by_ask
        except ValidationError as error:
            raise ValueError("in an ask, " + "; ".join(map(explain, error.errors()))) from None
        return self


class AskSettings(TableSettings):
    """The keys of an `[ask.NAME]` table that are no setting of a job."""

    when: Text | None = None
    media: bool = True
    follows: Text | None = None
    redo: Text | None = None


STEP_KEYS = [name for name in AskSettings.model_fields if name not in TableSettings.model_fields]


class SingleSettings(GeneratorSettings):
    model: PathText = setting(..., MAIN, "Hub name or local folder of a transformers model.", metavar="NAME")


class JobSpec(SingleSettings, TableSettings):
    """The settings of `shardgen run`, under their job-file names."""

    input: Annotated[tuple[PathText, ...], NotEmpty] = setting(
        ...,
        MAIN,
        "Parquet, JSONL, CSV, tars, PDFs or media: a file, folder, glob or URL; or hf:NAME for a hub dataset.",
        "repeatable",
        metavar="PATH",
    )
    output: PathText = setting(..., MAIN, "Folder for the results, on a disk or in a store.", metavar="FOLDER")
    limit: Annotated[int | None, Range(int, 1)] = setting(
        None, INPUT, "Do only the job's first N rows; a later run completes them."
    )
    skip_existing: Extension | None = setting(
        None, INPUT, "Leave out the media that has a sidecar with this extension.", "answers", metavar="EXT"
    )
    encoding: Encoding | None = setting(
        None, INPUT, "Encoding of text files, such as cp1250. Default: detected.", "answers", metavar="NAME"
    )

    endpoint: Endpoint | None = setting(
        None, SERVER, f"An OpenAI-compatible server that has --model. Put any key in {KEY_VARIABLE}.", metavar="URL"
    )
    endpoint_concurrency: Annotated[int, Range(int, 1, 16384)] = setting(
        512, SERVER, "The most requests that a worker has open. It sends fewer if the server is overloaded."
    )

    shard_rows: Annotated[int | None, Range(int, 1)] = setting(
        None, SAVING, "Rows in a shard of new input. Default: from the input's size, so that workers finish together."
    )
    start_shard: Annotated[int, Range(int, 0)] = setting(0, SAVING, "Leave out the shards numbered below this.")
    checkpoint_seconds: Annotated[float, Range(float, 0, 86400)] = setting(30, SAVING, "Save finished rows this often.")
    deadline: Annotated[float | None, Range(float, 0.001, 10**8)] = setting(
        None, SAVING, "Save and exit 75 after this many seconds."
    )
    retry_failed: bool = setting(
        False, SAVING, "Redo the rows that are not ok; --max-new-tokens may be higher for them."
    )
    overwrite: bool = setting(False, SAVING, "Redo the results that changed settings or inputs affect.")
    keep_removed: bool = setting(
        False, SAVING, "Keep the results of input files that are gone, though others have appeared."
    )
    stall_seconds: Annotated[float, Range(float, 1)] = setting(
        600,
        FAILURES,
        "Restart the worker if decoding one row, or one operation of the model, takes this long. "
        "A request to a server is sent again.",
    )
    store_retry_seconds: Annotated[float, Range(float, 0, 86400)] = setting(
        120, FAILURES, "Retry a failing store, mount, hub or server for this long, and then exit 1."
    )

    workers: WorkerCount = setting(
        None,
        WORKERS,
        "Local worker processes, or Ray actors; auto starts one per GPU. Default: 1, or auto with --ray.",
        metavar="N|auto",
    )
    ray: Text | None = setting(None, WORKERS, "Address of a Ray cluster to work on, such as auto.", metavar="ADDRESS")
    worker_count: Annotated[int, Range(int, 1, 100_000)] = setting(
        1, WORKERS, "Number of separately started workers that share the shards."
    )
    worker_index: Annotated[int | None, Range(int, 0)] = setting(
        None, WORKERS, "This worker's index among those, from 0. Default: JOB_COMPLETION_INDEX."
    )
    heartbeat_file: PathText | None = setting(
        None, MONITORING, "Touch this file every few seconds, unless the engine stalls.", metavar="FILE"
    )
    termination_log: PathText | None = setting(
        None, MONITORING, "Write the cause of a failure to this file.", metavar="FILE"
    )

    max_failed: Annotated[float, Range(float, 0, 1)] = setting(
        0.5, FAILURES, "Exit 4 when more than this share of the rows are invalid, oom or error."
    )
    require_progress: bool = setting(False, FAILURES, "Exit 1, and not 75, if stopped before any row was saved.")
    strict: bool = setting(False, FAILURES, "Exit 4 when any row is not ok.")
    log_prefix: Annotated[str, Field(max_length=200, pattern=r"^[^\r\n]*$")] = setting(
        "", MONITORING, "Text put before each JSON event."
    )

    @property
    def has_pool(self) -> bool:
        return bool(self.ray) or self.workers not in (None, 1)

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        def changed(names: Iterable[str], *owners: Settings) -> list[str]:
            pairs = ((name, owner) for name in names for owner in owners if name in type(owner).model_fields)
            return [name for name, owner in pairs if getattr(owner, name) != JobSpec.model_fields[name].default]

        if not self.endpoint and changed(["endpoint_concurrency"], self):
            raise ValueError("endpoint_concurrency needs an endpoint (--endpoint)")
        own_model = [name for group in (MODEL, SPEED, PADDING) for name in self.in_group(group)]
        for unfit, reason in (
            (changed(NOT_IN_PROTOCOL, self, *self.params_by_ask.values()), "OpenAI's protocol cannot express that"),
            (changed(own_model, self), "the server runs the model, so set that there"),
        ):
            if self.endpoint and unfit:
                names = ", ".join(f"{name} ({flag(name)})" for name in dict.fromkeys(unfit))
                raise ValueError(f"{names} cannot be used with --endpoint: {reason}")
        return self

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if re.match("hf:(?!//buckets/)", self.output):
            raise ValueError(
                "output (--output) cannot be a repository of the hub, where each checkpoint would be a commit. Use a "
                "disk or S3, and then publish with `shardgen export OUTPUT --format parquet -o hf:OWNER/NAME`"
            )
        if self.output.startswith("hf:") and (self.has_pool or self.worker_count > 1):
            raise ValueError("a bucket of the hub cannot settle a race, so several workers need a disk or S3 as output")
        return self

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.worker_count > 1 and self.worker_index is None:
            raise ValueError("worker_count needs worker_index (--worker-index), or JOB_COMPLETION_INDEX")
        if (self.worker_index or 0) >= self.worker_count:
            raise ValueError(
                f"worker_index (--worker-index, JOB_COMPLETION_INDEX) must be from 0 to {self.worker_count - 1}, not "
                f"{self.worker_index}; set --worker-count to the number of workers"
            )
        if self.has_pool:
            if ":" in self.device:
                raise ValueError(f"each of several workers gets a GPU of its own, so device cannot be {self.device}")
            if self.output.startswith("memory:"):
                raise ValueError("several workers cannot share an output in one process's memory")
        return self
