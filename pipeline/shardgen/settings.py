"""Every setting, once. Flags, job-file keys and variables are all derived from these fields."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from shardgen.errors import BadJobError, suggestion
from shardgen.values import (
    Asks,
    ChoiceTexts,
    Device,
    Encodable,
    Encoding,
    Extension,
    HeaderValue,
    Host,
    Location,
    NotEmpty,
    Options,
    Range,
    Repeatable,
    Schema,
    StopString,
    Text,
    WorkerCount,
)

# A `generation_end` event lists a count for each row, and has to stay under 16 KiB.
MAX_BATCH_SIZE = 2048
MAX_TOKENS = 2**24
MAX_FRAMES = 4096
MAX_SAMPLES, MAX_TOP_LOGPROBS = 128, 20  # as in OpenAI's API
# By each limit, the processor options that set the size in its place.
_FOR_BOTH = ("size", "do_resize", "crop_size", "min_pixels", "max_pixels", "max_image_size", "max_soft_tokens")
_FOR_TILES = ("min_patches", "max_patches", "max_num_patches", "max_tiles", "image_grid_pinpoints")
SIZE_OPTIONS = {
    "max_image_tokens": (*_FOR_BOTH, *_FOR_TILES, "max_image_tokens"),
    "max_video_tokens": (*_FOR_BOTH, "max_video_tokens"),
}


def _setting(default: Any, meaning: str) -> Any:
    return Field(default=default, description=meaning)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting {key}{suggestion(key, cls.model_fields)}")
        return values


class DeviceSettings(Settings):
    device: Device = _setting(
        "auto", "cpu, cuda, cuda:N, or cuda:all to spread the model; auto uses a GPU if there is one."
    )


class GeneratorSettings(DeviceSettings):
    """How requests are answered, wherever they come from."""

    prompt: Text | None = _setting(None, "Literal prompt for rows that have none.")
    system: Encodable | None = _setting(None, "System text for rows that have none.")
    answer_prefix: Text | None = _setting(None, "Start every answer with this text, and let the model go on from it.")
    raw: bool = _setting(False, "Send prompts with no chat template, and parse their special tokens.")
    media_placeholders: bool | None = _setting(
        None,
        "Whether each <image> or <video> in a text marks a place for media. Default: where the row has such media.",
    )
    template_option: Options = _setting({}, "A variable of the chat template, with a JSON value. Repeatable.")
    thinking: bool = _setting(False, "Let the model think first. Its thinking goes to `reasoning`.")

    media_root: Annotated[tuple[Location, ...], Repeatable] = _setting(
        (), "A folder that rows' media paths may reach. Repeatable."
    )
    allow_host: Annotated[tuple[Host, ...], Repeatable] = _setting(
        (), "Fetch rows' http(s) media from this host; * matches any public one. Repeatable."
    )
    fetch_concurrency: Annotated[int, Range(int, 1, 4096)] = _setting(64, "Downloads at once.")
    fetch_per_host: Annotated[int | None, Range(int, 1, 4096)] = _setting(
        None, "Downloads at once from one host. Default: three quarters of --fetch-concurrency."
    )
    fetch_timeout: Annotated[float, Range(float, 0.001, 86400)] = _setting(
        30, "Seconds for the whole download of an image. A video gets ten times as long."
    )
    fetch_retries: Annotated[int, Range(int, 0, 100)] = _setting(
        2, "Further tries of a download after a lost connection, a 429 or a 5xx."
    )
    user_agent: HeaderValue = _setting("shardgen", "The User-Agent header of downloads.")
    ignore_robots: bool = _setting(False, "Download media that its X-Robots-Tag keeps from AI use.")
    ignore_option: Annotated[tuple[Text, ...], Repeatable] = _setting(
        (), "An option of OpenAI requests, or a key of messages, that is not part of the request. Repeatable."
    )

    trust_remote_code: bool = _setting(False, "Run the Python code that comes with the model.")
    revision: Text | None = _setting(None, "Branch, tag or commit of a hub model.")
    adapter: Location | None = _setting(None, "Hub name or folder of a PEFT LoRA, merged at load.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "auto is bfloat16 on CUDA and float32 on a CPU."
    )
    quantize: Literal["fp8"] | None = _setting(
        None, "Quantize the text model's weights at load. An FP8 checkpoint needs no flag."
    )
    processor_option: Options = _setting(
        {}, "Option for the model's image or video processor, with a JSON value. Repeatable."
    )
    max_image_tokens: Annotated[int, Range(int, 0, MAX_TOKENS)] = _setting(
        1280, "Shrink a picture to at most this many tokens; 0 leaves it to the processor."
    )
    max_video_tokens: Annotated[int, Range(int, 0, MAX_TOKENS)] = _setting(
        16384, "Shrink a clip to at most this many tokens; 0 leaves it to the processor."
    )
    fps: Annotated[float | None, Range(float, 0.001, 1000)] = _setting(
        None, "Frames sampled per second of video. Default: the processor's own."
    )
    max_frames: Annotated[int | None, Range(int, 1, MAX_FRAMES)] = _setting(
        None, "Maximum frames per video. Default: the processor's own."
    )

    engine: Literal["auto", "continuous", "padded"] = _setting(
        "auto", "auto uses continuous for the supported model families, and padded for the rest."
    )
    batch_size: Annotated[int | None, Range(int, 1, MAX_BATCH_SIZE)] = _setting(
        None, "Maximum rows in flight. Default: from free memory."
    )
    max_padded_tokens: Annotated[int, Range(int, 1, MAX_TOKENS)] = _setting(
        16384, "Token budget of one step, and of one group as rows times longest prompt."
    )
    max_padding_ratio: Annotated[float, Range(float, 1)] = _setting(
        1.25, "Highest ratio of longest to shortest prompt in one group."
    )
    padding_multiple: Annotated[int, Range(int, 1, MAX_TOKENS)] = _setting(
        1, "Pad a group's width to a multiple of this."
    )
    minimum_width: Annotated[int, Range(int, 0, MAX_TOKENS)] = _setting(0, "Pad a group's width to at least this.")
    pad_batch_power2: bool = _setting(False, "Pad a group's rows to a power of two.")
    fixed_batch_size: Annotated[int | None, Range(int, 1, MAX_BATCH_SIZE)] = _setting(
        None, "Close every group at this many rows, and pad smaller ones up to it."
    )

    max_new_tokens: Annotated[int, Range(int, 1, MAX_TOKENS)] = _setting(
        512, "Token limit for rows that have none of their own."
    )
    temperature: Annotated[float, Range(float, 0, 100)] = _setting(0, "Sample at this temperature; 0 is greedy.")
    top_k: Annotated[int, Range(int, 0)] = _setting(0, "Sample from the K most likely tokens; 0 keeps all.")
    top_p: Annotated[float, Range(float, 0, 1, above=True)] = _setting(
        1, "Sample from the most likely tokens whose probabilities add up to this."
    )
    min_p: Annotated[float, Range(float, 0, 1)] = _setting(
        0, "Sample from the tokens with at least this share of the best one's probability."
    )
    # A far smaller one would make the logits infinite.
    repetition_penalty: Annotated[float, Range(float, 0.001, 100)] = _setting(
        1, "Above 1, tokens that are in the prompt or the answer so far become less likely."
    )
    seed: Annotated[int, Range(int, 0, 2**63)] = _setting(0, "With a row's id, this fixes its random draws.")
    stop: Annotated[tuple[StopString, ...], Repeatable] = _setting((), "End an answer before this text. Repeatable.")
    stop_loops: bool = _setting(False, "End an answer that repeats itself, as truncated.")
    json_schema: Schema = _setting(None, "File with a JSON schema that every answer must follow.")
    choice: Annotated[ChoiceTexts | None, Repeatable] = _setting(
        None, "Answer with the likeliest of these texts, and give each one's probability. Repeatable."
    )
    n: Annotated[int, Range(int, 1, MAX_SAMPLES)] = _setting(
        1, "Samples for each row. Above 1, it needs --temperature."
    )
    logprobs: bool = _setting(False, "Give the log probability of each answer, and of each of its tokens.")
    top_logprobs: Annotated[int, Range(int, 0, MAX_TOP_LOGPROBS)] = _setting(
        0, "Also give the K likeliest tokens at each place. It implies --logprobs."
    )
    drafter: Location = _setting("none", "For speculative decoding: none, ngram, mtp, or a Gemma 4 assistant's name.")
    draft_tokens: Annotated[int | None, Range(int, 1, 64)] = _setting(
        None, "Maximum draft tokens per row and step. Default: the assistant's own, else 6; 8 for ngram, 3 for mtp."
    )
    require_fast_kernels: bool = _setting(False, "Exit 3 unless `shardgen check` passes and no slow path is taken.")

    @property
    def asks(self) -> dict[str, "GeneratorSettings"]:
        """The settings of each named answer."""
        return {}

    @property
    def replaced_limits(self) -> dict[str, str]:
        """The token limits for media that a processor option replaces, each with that option."""
        return {limit: one for limit, names in SIZE_OPTIONS.items() for one in self.processor_option if one in names}

    @property
    def logprobs_top(self) -> int | None:
        """How many of the likeliest tokens go with each log probability. None if those are off."""
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def sample_extras(self) -> list[str]:
        """The result columns that each sample also gets."""
        return ["reasoning"] * self.thinking + ["token_ids"] * getattr(self, "token_ids", False)

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        if getattr(self, "ask", None):  # each answer is checked with its own settings
            return self
        others = {"thinking": self.thinking, "json_schema": self.json_schema is not None, "n": self.n > 1}
        for other in filter(others.get, others) if self.choice else ():
            raise ValueError(f"choice scores its answers and generates nothing, so it cannot be used with {other}")
        if self.n > 1 and not self.temperature:
            raise ValueError(
                f"n (--n) is {self.n}, but greedy decoding gives the same answer each time; set a temperature above 0"
            )
        return self

    @model_validator(mode="after")
    def _check_answer_prefix(self) -> Self:
        if self.answer_prefix and (
            other := "thinking" if self.thinking else self.json_schema is not None and "json_schema"
        ):
            raise ValueError(f"answer_prefix and {other} both decide how an answer starts; choose one")
        return self

    @model_validator(mode="after")
    def _check_raw(self) -> Self:
        if self.raw and self.system:
            raise ValueError("system needs the chat template, which raw turns off; write it into the prompt")
        if self.raw and self.template_option:
            raise ValueError("template_option needs the chat template, which raw turns off")
        if self.raw and self.media_placeholders:
            raise ValueError("with raw, a prompt holds the model's own placeholders; leave media_placeholders out")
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


# What a job's `[ask.NAME]` may set for itself.
SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop", "stop_loops")
ASK_SETTINGS = (
    *("system", "answer_prefix", "max_new_tokens", "json_schema", *SAMPLING_SETTINGS),
    *("choice", "n", "logprobs", "top_logprobs"),
)


def merged(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """With the settings of one answer or request. A choice and what generates an answer replace each other."""
    replaced: dict[str, Any] = {}
    if own.get("choice") is not None:
        replaced = {"json_schema": None, "n": 1, "thinking": False}
    elif own.get("json_schema") is not None:
        replaced = {"choice": None}
    if own.get("logprobs") is False:
        replaced["top_logprobs"] = 0
    return {**settings, **replaced, **own}


class AskSettings(GeneratorSettings):
    token_ids: bool = _setting(False, "Store the generated token ids.")


class TableSettings(AskSettings):
    """How a table's rows become requests."""

    id_column: Text | None = _setting(None, "Column with each row's id. Default: id, if there is one.")
    prompt_column: Text | None = _setting(None, "Column with each row's prompt. Default: prompt.")
    prompt_template: Text | None = _setting(None, "Each row's prompt, with every {column} filled in.")
    ask: Asks = _setting({}, "A prompt template whose answer goes to the column generated_NAME. Repeatable.")
    image_column: Text | None = _setting(None, "Column with an image or a list of them. Default: image, images.")
    video_column: Text | None = _setting(None, "Column with a video or a list of them. Default: video, videos.")
    start_column: Text | None = _setting(None, "Column with the time at which to start a clip. Default: video_start.")
    end_column: Text | None = _setting(None, "Column with the time at which to end a clip. Default: video_end.")
    segment_column: Text | None = _setting(None, "Column with the [start, end] of each row's stretch of its clip.")
    ignore_column: Annotated[tuple[Text, ...], Repeatable] = _setting(
        (), "A column that is only carried, and is not part of the request. Repeatable."
    )

    @property
    def asks(self) -> dict[str, GeneratorSettings]:
        job = {name: getattr(self, name) for name in AskSettings.model_fields}
        own = {name: {key: ask[key] for key in ask if key in ASK_SETTINGS} for name, ask in self.ask.items()}
        # So that `model_fields_set` says whether an answer has a limit of its own.
        return {
            name: AskSettings.model_construct(set(values), **dict(AskSettings(**merged(job, values))))
            for name, values in own.items()
        }

    @field_validator("ask")
    @classmethod
    def _check_each_ask(cls, asks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Also reads the schemas' files, whose content belongs to the job."""
        checked, known = {}, ("prompt", "prompt_template", *ASK_SETTINGS)
        for name, ask in asks.items():
            for key in ask.keys() - set(known):
                raise ValueError(f"{name} has the unknown key {key}{suggestion(key, known)}")
            if ("prompt" in ask) == ("prompt_template" in ask):
                raise ValueError(f"{name} needs either a prompt or a prompt_template")
            try:  # the job may give it the temperature that its `n` needs
                checked[name] = validate(TableSettings, {"temperature": 1} | ask).model_dump(
                    mode="json", include=set(ask)
                )
            except BadJobError as error:
                raise ValueError(f"{name}: {error}") from None
        return checked

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        given = [name for name in ("ask", "prompt_template", "prompt", "prompt_column") if getattr(self, name)]
        if len(given) > 1 and given[0] != "prompt":
            raise ValueError(f"{given[0]} makes every row's prompt, so {given[1]} would have no effect; choose one")
        if self.segment_column and (self.start_column or self.end_column):
            raise ValueError("segment_column has both times, so start_column and end_column would have no effect")
        for name in ("prompt", "image", "video", "start", "end", "segment"):
            if (column := getattr(self, f"{name}_column")) in self.ignore_column:
                raise ValueError(f"{name}_column and ignore_column both name {column}; choose one")
        try:
            _ = self.asks
        except ValidationError as error:
            raise ValueError("in an ask, " + "; ".join(map(_explain, error.errors()))) from None
        return self


class SingleSettings(GeneratorSettings):
    model: Location = _setting(..., "Hub name or local folder of a transformers model.")


class JobSpec(SingleSettings, TableSettings):
    """The settings of `shardgen run`, under their job-file names."""

    input: Annotated[tuple[Location, ...], NotEmpty] = _setting(
        ...,
        "Parquet, JSONL, CSV, tars or media: a file, folder, glob or URL; or hf:NAME for a hub dataset. Repeatable.",
    )
    output: Location = _setting(..., "Folder for the results, on a disk or in a store.")
    limit: Annotated[int | None, Range(int, 1)] = _setting(
        None, "Do only the job's first N rows; a later run completes them."
    )
    skip_existing: Extension | None = _setting(None, "Leave out the media that has a sidecar with this extension.")
    encoding: Encoding | None = _setting(None, "Encoding of text files, such as cp1250. Default: detected.")

    shard_rows: Annotated[int, Range(int, 1)] = _setting(50_000, "Cut new input files into shards of this many rows.")
    start_shard: Annotated[int, Range(int, 0)] = _setting(0, "Leave out the shards numbered below this.")
    checkpoint_seconds: Annotated[float, Range(float, 0, 86400)] = _setting(30, "Save finished rows this often.")
    deadline: Annotated[float | None, Range(float, 0.001, 10**8)] = _setting(
        None, "Save and exit 75 after this many seconds."
    )
    retry_failed: bool = _setting(False, "Redo the rows that are not ok; --max-new-tokens may be higher for them.")
    overwrite: bool = _setting(False, "Redo the results that changed settings or inputs affect.")
    keep_removed: bool = _setting(False, "Keep the results of input files that are gone, though others have appeared.")
    stall_seconds: Annotated[float, Range(float, 1)] = _setting(
        600, "Restart the worker if decoding one row, or one operation of the model, takes this long."
    )
    store_retry_seconds: Annotated[float, Range(float, 0, 86400)] = _setting(
        120, "Retry a failing store, mount or hub for this long, and then exit 1."
    )

    workers: WorkerCount = _setting(
        None,
        "Local worker processes, or Ray actors; auto starts one per GPU. Default: 1, or auto with --ray.",
    )
    ray: Text | None = _setting(None, "Address of a Ray cluster to work on, such as auto.")
    worker_count: Annotated[int, Range(int, 1, 100_000)] = _setting(
        1, "Number of separately started workers that share the shards."
    )
    worker_index: Annotated[int | None, Range(int, 0)] = _setting(
        None, "This worker's index among those, from 0. Default: JOB_COMPLETION_INDEX."
    )
    heartbeat_file: Location | None = _setting(None, "Touch this file every few seconds, unless the engine stalls.")
    termination_log: Location | None = _setting(None, "Write the cause of a failure to this file.")

    max_failed: Annotated[float, Range(float, 0, 1)] = _setting(
        0.5, "Exit 4 when more than this share of the rows are invalid, oom or error."
    )
    require_progress: bool = _setting(False, "Exit 1, and not 75, if stopped before any row was saved.")
    strict: bool = _setting(False, "Exit 4 when any row is not ok.")
    log_prefix: Annotated[str, Field(max_length=200, pattern=r"^[^\r\n]*$")] = _setting(
        "", "Text put before each JSON event."
    )

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.worker_count > 1 and self.worker_index is None:
            raise ValueError("worker_count needs worker_index (--worker-index), or JOB_COMPLETION_INDEX")
        if (self.worker_index or 0) >= self.worker_count:
            raise ValueError(
                f"worker_index (--worker-index, JOB_COMPLETION_INDEX) must be from 0 to {self.worker_count - 1}, not "
                f"{self.worker_index}; set --worker-count to the number of workers"
            )
        if self.ray or self.workers not in (None, 1):
            if ":" in self.device:
                raise ValueError(f"each of several workers gets a GPU of its own, so device cannot be {self.device}")
            if self.output.startswith("memory:"):
                raise ValueError("several workers cannot share an output in one process's memory")
        return self


S = TypeVar("S", bound=Settings)


def validate(kind: type[S], values: Mapping[str, Any]) -> S:
    """Settings from raw values, or one plain message that names all that is wrong with them."""
    try:
        return kind(**values)
    except ValidationError as error:
        raise BadJobError("; ".join(map(_explain, error.errors()))) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flag(name: str, value: str) -> str:
    return f"{flag(name)} {shlex.quote(value)}"


def as_keyword(name: str, value: str) -> str:
    return f"{name}={value!r}"


def _explain(problem: Mapping[str, Any]) -> str:
    message: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = f"{problem['loc'][0]} ({flag(problem['loc'][0])})"
    if problem["type"] == "missing":
        return f"{name} is required"
    if problem["type"] == "value_error":
        return f"{name} {message}"
    return f"{name}: {message.replace('Input should', 'must')}, not {problem['input']!r}"
