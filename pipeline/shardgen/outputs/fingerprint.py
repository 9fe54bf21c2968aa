"""What a job is: all that changes an answer, and nothing that changes only speed."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardgen.errors import BadJobError, is_transient
from shardgen.inputs.columns import USUAL
from shardgen.inputs.files import parse_schema
from shardgen.inputs.layouts import IMG2DATASET_FORMATS
from shardgen.inputs.readers.openai import GUIDED
from shardgen.inputs.rows import Row
from shardgen.migration import BEFORE_SETTINGS, Rules, rules_of
from shardgen.outputs.results import FileMetadata
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.settings import JobSpec
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure
from shardgen.types.fields import flag
from shardgen.types.params import REQUEST_OPTIONS, GenerationParams

# A shard's fingerprint has these only if one of its rows used them, so a change redoes only such shards.
FOR_SOME_ROWS = ("prompt", "system", "max_new_tokens", "processor_option", "fps", "max_frames")
# Each of these applies to the same rows as one of those.
MEDIA_LIMITS = {"max_image_tokens": "processor_option", "max_video_tokens": "fps"}
ANSWER_SETTINGS = {*GenerationParams.model_fields, *JobSpec.tagged("answers")}
FOR_EVERY_ROW = ANSWER_SETTINGS - {*FOR_SOME_ROWS, *MEDIA_LIMITS}
# Among a job's stored settings: the flags that override the options of OpenAI lines, if it has such lines.
OVERRIDES = "overrides"
# In place of a dtype. A server sizes media and samples in its own way, so its answers are not our engines'.
ON_A_SERVER = "endpoint"
# What transformers loads. Notes, scores and a trainer's state may lie beside it.
MODEL_FILE = re.compile(
    r"(?!\.)(.*\.(safetensors|jinja|model|tiktoken)|.*model.*\.bin|(merges|vocab)\.txt"
    r"|.*(config|token|vocab|template|index|tekken).*\.json)"
)


@dataclass(frozen=True)
class JobRecord:
    """The manifest's description of a job. Its field names are part of the output format."""

    model: str  # a hub name, or where a local folder was
    model_files: Mapping[str, str]  # a local folder's, by name: their SHA-256
    revision: str | None  # as it was asked for
    commit: str | None  # what that came to
    dtype: str  # `auto` until the model is first loaded
    settings: Mapping[str, Any]  # ANSWER_SETTINGS
    schema: str  # of the results: Arrow IPC, in base64
    adapter_commit: str | None = None
    chat_format: str | None = None  # as `LoadedModel` has it. Not in the fingerprint, as early folders lack it

    @property
    def rules(self) -> Rules:
        return rules_of(parse_schema(self.schema)) if self.schema else Rules()

    @property
    def asks(self) -> dict[str, dict[str, Any]]:
        """By name. A job without asks has one, named ""."""
        return json.loads(self.settings.get("ask") or "{}") or {"": {}}

    @property
    def media_placeholders(self) -> bool | None:
        return None if (stored := self.settings.get("media_placeholders")) == "auto" else bool(stored)

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """Returns `spec` with the job's commit, dtype and token limits. Those of a retry are in `retry_limits`."""
        stored = {name: value for name, value in BEFORE_SETTINGS.items() if name not in self.settings}
        stored |= {"max_new_tokens": self.settings["max_new_tokens"]}
        others = {"revision": self.commit or spec.revision, "dtype": self.dtype, "ask": self.asks if spec.ask else {}}
        return spec.model_copy(update={**stored, **others, "media_placeholders": self.media_placeholders})

    def retry_limits(self, spec: JobSpec) -> dict[str, int]:
        """By ask. A job's limit that was only repeated, as by its job file, raises no ask's."""
        # The default may be stored though nobody gave it.
        stored, default = self.settings["max_new_tokens"], JobSpec.model_fields["max_new_tokens"].default
        is_new = "max_new_tokens" in spec.model_fields_set and (spec.max_new_tokens != stored or stored == default)
        least = spec.max_new_tokens if is_new else 0
        return {name: max(least, ask.get("max_new_tokens", 0)) for name, ask in spec.asks.items()}

    def made(self, metadata: FileMetadata) -> bool:
        return metadata.fingerprint == self.fingerprint(metadata.uses)

    def fingerprint(self, uses: Collection[str] = FOR_SOME_ROWS) -> str:
        # Unset settings are left out, so that one which a later release adds changes no fingerprint.
        settings = {
            name: value
            for name, value in self.settings.items()
            if value and (MEDIA_LIMITS.get(name, name) in uses or name in FOR_EVERY_ROW)
        }
        parts = [self.model_files or self.model, self.commit, self.dtype, settings, self.schema]
        parts += [self.adapter_commit] if self.adapter_commit else []
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def settings_used(row: Row) -> set[str]:
    """Which of FOR_SOME_ROWS the row's answers may depend on."""
    if isinstance(content := row.content, Failure):
        return set()
    uses = set() if content.system.strip() else {"system"}
    if not (content.prompt.strip() or content.turns):
        uses.add("prompt")
    if "max_new_tokens" not in row.options:
        uses.add("max_new_tokens")
    for ref in content.media:
        uses |= {"processor_option", "fps", "max_frames"} if ref.modality == "video" else {"processor_option"}
    return uses


def record_for(
    spec: JobSpec, stored: JobRecord | None, cache: VerificationCache, stores: Stores, has_options: bool = False
) -> tuple[JobRecord, dict[str, str]]:
    """Returns the job that `spec` asks for, and by setting, in words, how it differs from the stored one.

    With `has_options`, the stored job has answered requests that have options of their own.
    """
    folder = Path(spec.model)
    model, files = spec.model, {}
    if folder.is_dir() and not spec.endpoint:
        model, files = str(folder.resolve()), _hash_model(folder, spec.trust_remote_code, cache, stores)
    settings = _answer_settings(spec, cache, stores) | ({OVERRIDES: overrides_of(spec)} if has_options else {})
    fresh = JobRecord(
        model,
        files,
        spec.revision,
        None,
        ON_A_SERVER if spec.endpoint else spec.dtype,
        settings,
        stored.schema if stored else "",
    )
    if stored is None:
        return fresh, {}

    if spec.retry_failed and ("max_new_tokens" not in spec.model_fields_set or _raises_limit(spec, stored)):
        settings["max_new_tokens"] = stored.settings["max_new_tokens"]
    if spec.retry_failed and spec.ask and _only_raises_limits(spec.ask, stored.asks):
        settings["ask"] = stored.settings["ask"]
    model_changes = _model_changes(spec, stored, fresh)
    if spec.media_placeholders is None and stored.media_placeholders is False and not model_changes:
        settings["media_placeholders"] = False  # as in a job that was begun when that was the default
    redoes_media = model_changes or settings["processor_option"] != (stored.settings.get("processor_option") or {})
    for name in () if redoes_media else BEFORE_SETTINGS.keys() - stored.settings.keys():
        if not (name in spec.model_fields_set and settings[name]):
            del settings[name]
    changes = {
        name: _changed(name, stored.settings.get(name), value)
        for name, value in settings.items()
        if (stored.settings.get(name) or None) != (value or None)
    }
    if model_changes:
        return fresh, {"model": model_changes} | changes
    # A rerun that names no revision or dtype takes the stored ones.
    record = replace(stored, settings=settings) if changes else stored
    if settings["adapter"] != stored.settings.get("adapter"):
        record = replace(record, adapter_commit=None)
    if spec.dtype not in ("auto", stored.dtype):
        record, changes = (
            replace(record, dtype=spec.dtype),
            {"dtype": _changed("dtype", stored.dtype, spec.dtype)} | changes,
        )
    return record, changes


def overrides_of(spec: JobSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", include=spec.model_fields_set & set(REQUEST_OPTIONS))


def _answer_settings(spec: JobSpec, cache: VerificationCache, stores: Stores) -> dict[str, Any]:
    """Those that have no effect count as unset."""
    settings = spec.model_dump(mode="json", include=ANSWER_SETTINGS)
    for name, field in GenerationParams.model_fields.items():
        if name not in FOR_SOME_ROWS and field.default and settings[name] == field.default:
            settings[name] = None
    settings |= dict.fromkeys(spec.replaced_limits)
    settings |= dict.fromkeys(() if spec.split == "scenes" else ("min_scene", "max_scene"))
    settings |= {"media_placeholders": "auto"} if spec.media_placeholders is None else {}
    # To ignore any other name only lets rows run that were refused, so it may be added to a job that has begun.
    read = {*USUAL, *IMG2DATASET_FORMATS}
    obeyed = {*REQUEST_OPTIONS, *GUIDED, "continue_final_message"}
    settings["ignore_column"] = sorted(read.intersection(spec.ignore_column))
    settings["ignore_option"] = sorted(obeyed.intersection(spec.ignore_option))
    settings["logprobs"] = spec.logprobs_top is not None
    if not spec.draws:
        settings |= dict.fromkeys(JobSpec.tagged("draws")) | ({"seed": spec.seed} if spec.prompt_pool else {})
    if spec.examples:
        settings["examples"] = f"sha256:{hashlib.sha256(json.dumps(spec.examples).encode()).hexdigest()[:32]}"
    if spec.json_schema is not None:  # as text, since the order of its properties is that of the answers'
        settings["json_schema"] = json.dumps(spec.json_schema)
    settings["ask"] = json.dumps(settings["ask"]) if spec.ask else None  # their order counts too
    if spec.adapter and Path(spec.adapter).is_dir():
        files = json.dumps(_hash_model(Path(spec.adapter), False, cache, stores), sort_keys=True)
        settings["adapter"] = f"sha256:{hashlib.sha256(files.encode()).hexdigest()[:32]}"
    return settings


def _raises_limit(spec: JobSpec, stored: JobRecord) -> bool:
    return bool(spec.ask or spec.max_new_tokens > stored.settings["max_new_tokens"])


def _only_raises_limits(asks: Mapping[str, dict[str, Any]], old: Mapping[str, dict[str, Any]]) -> bool:
    limit = "max_new_tokens"
    return list(asks) == list(old) and all(
        ask | {limit: 0} == old[name] | {limit: 0} and ask.get(limit, 0) >= old[name].get(limit, 0)
        for name, ask in asks.items()
    )


def _model_changes(spec: JobSpec, stored: JobRecord, fresh: JobRecord) -> str | None:
    old, new = stored.model_files, fresh.model_files
    if (stored.dtype == ON_A_SERVER) != bool(spec.endpoint):
        return f"it was begun {'without' if spec.endpoint else 'with'} an endpoint (--endpoint)"
    if old and new:
        differing = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
        return f"model (--model) has other contents in {', '.join(differing[:5])}" if differing else None
    if stored.model not in (fresh.model, str(Path(spec.model).resolve())):  # a finished job's folder may be gone
        return _changed("model", stored.model, fresh.model)
    if spec.revision not in (None, stored.revision or "main", stored.commit):
        return _changed("revision", stored.commit, spec.revision)
    return None


def _changed(name: str, old: Any, new: Any) -> str:
    if name == OVERRIDES:
        return f"the settings that replace the requests' own options were {old or 'none'}, and are {new or 'none'}"
    return f"{name} ({flag(name)}) " + (
        "has changed" if name in JobSpec.tagged("private") else f"was {old!r}, and is {new!r}"
    )


def _hash_model(folder: Path, with_code: bool, cache: VerificationCache, stores: Stores) -> dict[str, str]:
    """A file is read only when its size or time is new."""

    def counts(name: str) -> bool:
        return bool(MODEL_FILE.fullmatch(name)) or (with_code and name.endswith(".py"))

    digests = {}
    try:
        for part in ("", "additional_chat_templates/"):
            location = stores.at(str(folder / part))
            for entry in location.entries(counts):
                if entry.size:
                    fact = f"model {location / entry.name} {entry.stamp}"
                    if not cache.get(fact):
                        with (folder / part / entry.name).open("rb") as file:
                            cache.add(fact, hashlib.file_digest(file, "sha256").hexdigest())
                    digests[part + entry.name] = cache.get(fact)
    except OSError as error:
        if is_transient(error):
            raise
        raise BadJobError(f"cannot read model file {error.filename}: {error.strerror}") from error
    return digests
