"""The columns of an exported dataset, and the features by which `datasets` knows its pictures and its classes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, one_line
from shardgen.inputs.files import InputFile
from shardgen.inputs.readers import arrow, parquet
from shardgen.inputs.readers.base import ScanOptions, is_reserved
from shardgen.media.modalities import media_kind
from shardgen.outputs.answers import column_of
from shardgen.outputs.joined import JoinedFile
from shardgen.outputs.schema import CAST_ERRORS, PREFIX
from shardgen.stores.location import Location

FRAMES = "frames"  # of the clips that are given as pictures
FEATURES = {"image": "Image", "video": "Video", "audio": "Audio", "document": "Pdf", FRAMES: "Image"}
FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
SEVERAL = 2

Files = Mapping[str, Sequence[Mapping[str, Any] | None]]  # a row's, by the keys of FEATURES
Counts = Mapping[str, int]  # by the same keys: the most that a row has, up to SEVERAL
Feature = dict[str, Any]


class TooNarrowError(Exception):
    """A row has more media than the schema has room for."""

    def __init__(self, counts: Counts) -> None:
        self.counts = counts


def expected_counts(files: Sequence[JoinedFile]) -> Counts:
    """As far as the inputs' names and types tell."""
    counts = dict.fromkeys(FEATURES, 0)
    for file in files:
        first = file.chain[-1]
        for kind in set(map(media_kind, first.results.manifest.files[first.saved.metadata.source].members.examples)):
            counts[kind or "image"] = max(counts[kind or "image"], 1)
        for name in _replaced(file, "image") if not first.original.entry.is_folder else ():
            column = file.schema.field(name).type
            counts["image"] = max(counts["image"], SEVERAL if hasattr(column, "value_field") else 1)
    return counts


class DatasetSchema:
    """Each modality has one column, which takes the place and the name of the input's, if that had one."""

    def __init__(self, files: Sequence[JoinedFile], counts: Counts) -> None:
        self._counts = counts
        self.remarks: list[str] = []
        replaced = {
            kind: list(dict.fromkeys(name for file in files for name in _replaced(file, kind))) for kind in FEATURES
        }
        if counts[FRAMES] and not counts["video"]:
            replaced[FRAMES], replaced["video"] = replaced["video"], []
        # A media folder has a column for each modality, even if it has no such files.
        has_folders = all(file.chain[-1].original.entry.is_folder for file in files)
        gone = {name for kind in FEATURES if counts[kind] or has_folders for name in replaced[kind]}
        types = {field.name: field.type for field in _unified(files, gone)}
        features = self._common_features(files, types)
        self._classes = {
            name: {text: number for number, text in enumerate(feature["names"])}
            for name, feature in features.items()
            if types[name] == pa.string() and feature.get("_type") == "ClassLabel"
        }
        types |= dict.fromkeys(self._classes, pa.int64())
        self._media: dict[str, tuple[str, bool]] = {}  # by column: its kind, and whether it is a list
        for kind in (kind for kind in FEATURES if counts[kind]):
            is_list = counts[kind] >= SEVERAL or kind == FRAMES
            name = replaced[kind][0] if len(replaced[kind]) == 1 else f"{kind}s" if is_list and kind != FRAMES else kind
            while name in types:
                name = f"media_{name}"
            self._media[name], feature = (kind, is_list), {"_type": FEATURES[kind]}
            types[name] = pa.list_(FILE) if is_list else FILE
            features[name] = {"_type": "Sequence", "feature": feature} if is_list else feature
        order = dict.fromkeys(["id", *self._media, *types])
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        self.arrow = pa.schema([(name, types[name]) for name in order], metadata)

    def batch(self, batch: pa.RecordBatch, media: Sequence[Files]) -> pa.RecordBatch:
        """Of joined rows, and the media of each."""
        most = {kind: min(SEVERAL, max(len(own[kind]) for own in media)) for kind in FEATURES}
        if any(most[kind] > self._counts[kind] for kind in FEATURES):
            raise TooNarrowError({kind: max(most[kind], self._counts[kind]) for kind in FEATURES})
        arrays = []
        for field in self.arrow:
            if field.name in self._media:
                kind, is_list = self._media[field.name]
                values = [own[kind] if is_list else next(iter(own[kind]), None) for own in media]
                arrays.append(pa.array(values, field.type))
            elif field.name not in batch.schema.names:
                arrays.append(pa.nulls(len(batch), field.type))
            elif numbers := self._classes.get(field.name):
                arrays.append(pa.array(map(numbers.get, batch[field.name].to_pylist()), field.type))
            else:
                arrays.append(batch[field.name].cast(field.type))
        return pa.record_batch(arrays, schema=self.arrow)

    def _common_features(self, files: Sequence[JoinedFile], types: Mapping[str, pa.DataType]) -> dict[str, Feature]:
        found: dict[str, list[Feature]] = {}
        # The result files of one input file have the same features, and each would read its footer again.
        by_input = {_lineage(file): file for file in files}
        for file in by_input.values():
            own = _features_of(file)
            for name in (name for name in file.schema.names if name in types):
                if own.get(name, {}) not in found.setdefault(name, []):
                    found[name].append(own.get(name, {}))
        for name in (name for name in found if len(found[name]) > 1 and "ClassLabel" in str(found[name])):
            self.remarks.append(f"{name} is no ClassLabel, as the input's files have different classes for it.")
        return {name: features[0] for name, features in found.items() if len(features) == 1 and features[0]}


def _lineage(file: JoinedFile) -> tuple[Location, ...]:
    return *(one.location.parent for one in file.chain), file.chain[-1].original.location


def _replaced(file: JoinedFile, kind: str) -> list[str]:
    """The input's columns that hold this modality. An ImageFolder's names of files are kept."""
    is_listed = file.chain[-1].original.known and not file.from_input
    return [] if is_listed else [name for name in file.media_sources.get(kind, ()) if name in file.schema.names]


def _unified(files: Sequence[JoinedFile], without: set[str]) -> pa.Schema:
    schemas = [
        pa.schema([(one.name, one.type) for one in schema if one.name not in without and not is_reserved(one.name)])
        for schema in {file.schema for file in files}
    ]
    try:
        return pa.unify_schemas(sorted(schemas, key=str), promote_options="permissive")
    except CAST_ERRORS as error:
        raise BadJobError(f"the input's files cannot share one dataset's columns: {one_line(str(error))}") from error


def _features_of(file: InputFile) -> dict[str, Feature]:
    """Those that the input was saved with, and the classes of each answer that was chosen with --choice."""
    if not isinstance(file, JoinedFile):
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            if file.reader and file.reader in (parquet, arrow):
                metadata = file.reader.scan(file.location, file.entry, ScanOptions()).schema.metadata
                saved = json.loads(metadata[b"huggingface"])["info"]["features"]
                return {name: _as_mapping(feature) for name, feature in saved.items()}
        return {}
    before, job = _features_of(file.original), file.results.job
    names = {here: there.removeprefix(PREFIX) for here, there in file.from_results.items() if there.startswith(PREFIX)}
    features = {here: before[there] for here, there in (names | dict(file.from_input)).items() if there in before}
    for name, ask in {"": next(iter(job.asks.values())), **job.asks}.items():
        if column_of("choice_probs", name) in file.results.schema.names:
            prefix = (ask.get("answer_prefix", job.settings.get("answer_prefix")) or "").rstrip(" ")
            choices = [(prefix + choice).strip() for choice in ask.get("choice") or job.settings["choice"]]
            features[column_of("generated_text", name)] = {"_type": "ClassLabel", "names": choices}
    return features


def _as_mapping(feature: Any) -> Feature:
    """Earlier versions of `datasets` write a list's feature in brackets."""
    return {"_type": "List", "feature": feature[0]} if isinstance(feature, list) else dict(feature)
