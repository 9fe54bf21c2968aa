"""The card of a published dataset, and keeping what is private out of the card and the rows."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardgen.errors import counted
from shardgen.outputs.fingerprint import ON_A_SERVER
from shardgen.outputs.job_results import JobResults
from shardgen.settings import KEY_VARIABLE, JobSpec

TAG = "shardgen"  # among a card's tags, so that no one else's is replaced unasked
# Each pattern means the same in Python and in Arrow. What follows its first group is taken out.
SECRET_NAMES = r"(?:x-(?:amz|goog)-)?signature|sig|(?:access_)?token|api_?key"
SIGNED_QUERY = rf"(?i)(https?://[^\s?\"']+)\?(?:[^\s\"']*[&;])?(?:{SECRET_NAMES})=[^\s\"']*"
LOGIN, TOKEN = r"(://)[^\s/@]*:[^\s/@]*@", r"\b(hf_|sk-(?:[a-z]+-)?)[A-Za-z0-9]{30,}\b"


class Redactor:
    """Takes out tokens, the signatures of URLs, and the folders in which the job's files lie."""

    def __init__(self, results: JobResults) -> None:
        jobs = list(results.lineage())
        folders = {
            one for job in jobs for one in (*job.manifest.roots, *job.manifest.media_roots, str(job.output.location))
        }
        own = sorted((one for one in folders if len(one) > 1 and not one.startswith(("hf:", "http"))), key=len)
        keys = [key for name in (KEY_VARIABLE, "HF_TOKEN") if len(key := os.environ.get(name, "").strip()) >= 8]
        # A folder's path is not looked for inside a word or a URL.
        exact = [rf"(^|[^\w/.-]|file://){_literal(folder)}(?:/|\b|$)" for folder in reversed(own)]
        exact += [f"(){_literal(key)}" for key in keys]
        self._patterns, self.changed = [SIGNED_QUERY, LOGIN, TOKEN, *exact], set[str]()

    def text(self, text: str) -> str:
        for pattern in self._patterns:
            text = re.sub(pattern, r"\1", text)
        return text

    def batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [self._array(name, array) for name, array in zip(batch.schema.names, batch.columns, strict=True)]
        return pa.record_batch(arrays, schema=batch.schema)

    def _array(self, name: str, array: Any) -> Any:
        kind = array.type
        if pa.types.is_struct(kind) and kind.num_fields:
            fields = [self._array(name, array.field(index)) for index in range(kind.num_fields)]
            return pa.StructArray.from_arrays(fields, fields=list(kind), mask=array.is_null())
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            lengths = pc.list_value_length(array).fill_null(0)
            offsets = pa.concat_arrays([pa.array([0], lengths.type), pc.cumulative_sum(lengths)])
            return type(array).from_arrays(offsets, self._array(name, array.flatten()), kind, mask=array.is_null())
        if kind.num_fields and "string" in str(kind):  # a rare kind, such as a map
            return pa.array(self._value(name, array.to_pylist()), kind)
        if not (pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_dictionary(kind)):
            return array
        if pa.types.is_dictionary(kind):
            return pa.DictionaryArray.from_arrays(array.indices, self._array(name, array.dictionary))
        clean = array
        for pattern in self._patterns:
            clean = pc.replace_substring_regex(clean, pattern, r"\1")
        self.changed |= set() if clean.equals(array) else {name}
        return clean

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._value(name, inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._value(name, inner) for inner in value)
        if isinstance(value, str) and (clean := self.text(value)) != value:
            self.changed.add(name)
            return clean
        return value


def card_of(results: JobResults, name: str, pattern: str, rows: int, statuses: Sequence[str]) -> str:
    """`pattern` matches the dataset's files."""
    front = {
        "tags": [TAG, "synthetic"],
        "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": pattern}]}],
    }
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---", "", f"# {name}", ""]
    lines.append(
        f"This dataset has {counted(rows, 'row')} with the status {' or '.join(statuses)}. Its answers were written by "
        "a model, in a shardgen job, and no person has checked them."
    )
    for number, job in enumerate(reversed(list(results.lineage()))):
        lines += ["", "## The next job, over those answers" if number else "## The job", "", *_about(job)]
    return Redactor(results).text("\n".join(lines)) + "\n"


def _about(results: JobResults) -> Iterator[str]:
    job, counts = results.job, Counter[str]()
    for saved in results.saved:
        counts.update(saved.metadata.counts)
    is_path = bool(job.model_files) or job.model.startswith(("/", ".", "~"))  # a server may name its model by a path
    facts = {"model": os.path.split(job.model.rstrip("/"))[1] if is_path else job.model, "commit": job.commit}
    facts |= {"answered by": "a server"} if job.dtype == ON_A_SERVER else {"dtype": job.dtype}
    inputs = [
        f"{text}, at {root.rpartition('@')[2]}"
        for text, root in results.manifest.pinned.items()
        if text in results.manifest.inputs
    ]
    yield from _fenced(
        json.dumps(
            {**{k: v for k, v in facts.items() if v}, "rows": dict(counts)} | ({"input": inputs} if inputs else {}),
            indent=2,
            ensure_ascii=False,
        ),
        "json",
    )
    settings = {
        name: value for name, value in job.settings.items() if value and name != "ask" and not _is_default(name, value)
    }
    for ask, own in {"": settings, **{name: dict(own) for name, own in job.asks.items() if name}}.items():
        for key in ("system", "prompt", "prompt_template"):
            if text := own.pop(key, None):
                yield from ["", f"`{key}`{f' of the ask `{ask}`' if ask else ''}:", "", *_fenced(text, "text")]
        own |= {"examples": "given"} if own.get("examples") else {}  # they may hold whole pictures
        if own:
            yield from ["", f"Settings of the ask `{ask}`:" if ask else "Settings that are not the default:", ""]
            yield from _fenced(json.dumps(own, indent=2, ensure_ascii=False, sort_keys=True), "json")


def _is_default(name: str, value: Any) -> bool:
    return value == "auto" or (name in JobSpec.model_fields and value == JobSpec.model_fields[name].default)


def _fenced(text: str, language: str) -> list[str]:
    """No text can end this fence, so none becomes Markdown or HTML."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence + language, text, fence]


def _literal(text: str) -> str:
    return re.sub(r"([!-/:-@\[-^`{-~])", r"\\\1", text)
