"""The output folder: which job it belongs to, and what it already holds."""

import base64
import hashlib
import io
import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, JobError, describe, is_passing
from shardgen.records import FAILED
from shardgen.settings import JobSpec, flag
from shardgen.storage.atomic import publish
from shardgen.storage.results import Receipt, ResultWriter, read_receipt
from shardgen.storage.shards import Shard, inspect_shard

FORMAT_VERSION = 1
# These change what a result file holds. The others change only speed, or how much of the job is done.
ANSWER_SETTINGS = (
    "model",
    "prompt",
    "system",
    "processor_option",
    "fps",
    "max_frames",
    "max_new_tokens",
    "id_column",
    "prompt_column",
    "image_column",
    "video_column",
    "token_ids",
)
PRIVATE_SETTINGS = ("prompt", "system")  # never shown in events
RESULT_NAME = re.compile(r".*-[0-9a-f]{12}\.parquet")


@dataclass(frozen=True)
class JobRecord:
    settings: Mapping[str, Any]  # ANSWER_SETTINGS
    revision: str | None  # as it was asked for
    commit: str | None  # what that came to
    dtype: str
    roots: Mapping[str, str]  # an input root's path -> its label in `source`
    schema: pa.Schema


def answer_settings(spec: JobSpec) -> dict[str, Any]:
    settings = spec.model_dump(mode="json", include=set(ANSWER_SETTINGS))
    return settings | ({"model": str(Path(spec.model).resolve())} if Path(spec.model).is_dir() else {})


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._record_path, self._scratch = path / "_shardgen" / "job.json", path / "_shardgen" / "tmp"

    def load_record(self, spec: JobSpec) -> JobRecord | None:
        """The record of the job whose results are here. Refuses a folder that is not this job's."""
        if self.path.exists() and not self.path.is_dir():
            raise BadJobError(f"output {self.path} is a file, not a folder")
        names = self.result_names()
        if not names:  # nothing to mix with, so a failed first try does not tie the folder to its settings
            return None
        strangers = [name for name in names if not RESULT_NAME.fullmatch(name)]
        if strangers or not self._record_path.exists():
            raise BadJobError(
                f"output {self.path} holds {(strangers or names)[0]}, which is not a result of this job; "
                "choose another --output"
            )
        record = self._read_record()
        if changes := _changes(record, spec):
            raise BadJobError(
                f"output {self.path} belongs to a different job: {'; '.join(changes)}. "
                "Restore those settings, or choose another --output"
            )
        return record

    def result_names(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("[!._]*.parquet"))

    def create(self) -> None:
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._scratch).close()
        except OSError as error:
            kind = JobError if is_passing(error) else BadJobError
            raise kind(f"cannot write to output {self.path}: {error.strerror}") from error

    def save_record(self, record: JobRecord) -> None:
        schema = base64.b64encode(record.schema.serialize()).decode()
        text = json.dumps({"format": FORMAT_VERSION, **vars(record), "schema": schema}, indent=2)
        publish(io.BytesIO(text.encode()), self._record_path, self._scratch)

    def result_path(self, source: str) -> Path:
        """Readable, and by its hash unique to the source. It depends on nothing else."""
        stem = re.sub(r"[^A-Za-z0-9-]+", "_", source.rpartition(".")[0] or source)[-100:].strip("_-")
        return self.path / f"{stem or 'shard'}-{hashlib.sha256(source.encode()).hexdigest()[:12]}.parquet"

    def has_results(self, input_path: Path, source: str) -> bool:
        receipt = read_receipt(self.result_path(source))
        return receipt is not None and receipt.input_signature == inspect_shard(input_path, source).signature

    def receipt(self, shard: Shard) -> Receipt | None:
        receipt = read_receipt(self.result_path(shard.source))
        if receipt and receipt.input_signature != shard.signature:
            raise BadJobError(
                f"input {shard.path} has changed since its results were written. "
                f"Delete {self.result_path(shard.source)} to redo it, or choose another --output"
            )
        # A trial in which every row failed showed a fault of the job's. The full run must not inherit its rows.
        if receipt and sum(receipt.counts.get(status, 0) for status in FAILED) == receipt.rows < shard.rows:
            return None
        return receipt

    def writer(self, shard: Shard, schema: pa.Schema) -> ResultWriter:
        return ResultWriter(shard, self.result_path(shard.source), self._scratch, schema)

    def _read_record(self) -> JobRecord:
        try:
            fields = json.loads(self._record_path.read_bytes())
            if (version := fields.pop("format")) == FORMAT_VERSION:
                schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(fields["schema"])))
                return JobRecord(**fields | {"schema": schema})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadJobError(f"{self._record_path} is damaged: {describe(error)}") from error
        raise BadJobError(
            f"output {self.path} has format {version}, and this shardgen reads format {FORMAT_VERSION}; upgrade it"
        )


def _changes(record: JobRecord, spec: JobSpec) -> list[str]:
    pairs = {name: (record.settings.get(name), value) for name, value in answer_settings(spec).items()}
    # A rerun that names no revision or dtype takes the recorded ones.
    if spec.revision not in (None, record.revision or "main", record.commit):
        pairs["revision"] = (record.commit, spec.revision)
    if spec.dtype != "auto":
        pairs["dtype"] = (record.dtype, spec.dtype)
    return [
        f"{name} ({flag(name)}) " + ("has changed" if name in PRIVATE_SETTINGS else f"was {old!r}, and is {new!r}")
        for name, (old, new) in pairs.items()
        if old != new
    ]
