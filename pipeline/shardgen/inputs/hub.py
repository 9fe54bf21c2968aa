"""`hf:NAME` inputs. Parquet files and tars are streamed from a commit, and `datasets` says which ones are meant.

It fetches and converts any other dataset, and the Arrow files in its cache are then read like any.
"""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from shardgen.errors import BadJobError, JobError, describe, one_line, transient_download_fault
from shardgen.inputs.files import PARQUET_SUFFIXES
from shardgen.inputs.readers.compression import suffix_of
from shardgen.inputs.readers.parquet import opened
from shardgen.inputs.sources import FoundFile
from shardgen.stores.base import TransientError
from shardgen.stores.location import Stores

STREAMED = {"parquet": PARQUET_SUFFIXES, "webdataset": (".tar",)}  # by the builder that `datasets` has for them
CHANGING = ("columns", "filters", "features")  # a config with these has other rows than its files
FORM = "hf:NAME[@REVISION][:CONFIG[:SPLIT]]"
_NAME = re.compile(r"hf:(?P<path>[^@:]+)(@(?P<revision>[^:]+))?(:(?P<name>[^:]*)(:(?P<split>\w[\w.-]*))?)?")

# In the cache: a dataset's folder, its config with a hash of the options, its version, and a hash of its contents.
_CACHED = re.compile(r"(.*/[^/]+?)(?:-[0-9a-f]{16})?/\d+\.\d+\.\d+/[0-9a-f]{16,}")
_STREAMED = re.compile(r"(hf://datasets/[^@]+)@[0-9a-f]{40}")


def is_hub_name(text: str) -> bool:
    return text.startswith("hf:") and not text.startswith("hf://")  # that is a file in fsspec's store


def pins_of(inputs: Collection[str], pinned: Mapping[str, str], roots: Collection[str]) -> dict[str, str | None]:
    """For a job that has begun. One that has read from the cache of `datasets` goes on with that."""
    downloaded = filter(is_hub_name, inputs) if any(map(_CACHED.fullmatch, roots)) else ()
    return {**dict.fromkeys(downloaded), **pinned}


def streamed_files(text: str, root: str | None, stores: Stores) -> list[FoundFile]:
    """Empty for a dataset that has to go through `datasets`. `root` is that of an earlier run."""
    from huggingface_hub import is_offline_mode

    from shardgen.stores.hub_files import files_of

    with _loading(text) as arguments:
        name, revision = str(arguments["path"]), root.rpartition("@")[2] if root else arguments["revision"]
        if not root and (Path(name).is_dir() or "/" not in name or is_offline_mode()):
            return []
        subject = f"could not fetch input {text}: the hub"
        builder = stores.retry(subject, text, partial(_builder, name, arguments["name"], revision, bool(root)))
        if builder.name not in STREAMED or any(getattr(builder.config, key, None) for key in CHANGING):
            return []
        splits = {str(split): urls for split, urls in builder.config.data_files.items()}
        if (split := arguments["split"]) and split not in splits:
            raise ValueError(f"it has no split {split}, but {', '.join(splits)}")
        urls, top = set(splits[split]) if split else set().union(*splits.values()), stores.at(builder.base_path)
        listed = (FoundFile(top / path, entry, top) for path, entry in files_of(top, subject).items())
        files = [
            file
            for file in listed
            if str(file.location) in urls and suffix_of(file.entry.name) in STREAMED[builder.name]
        ]
        if len(files) < max(1, len(urls)) or (
            builder.name == "parquet" and not _has_features(files[0], builder.info.features)
        ):
            return []
        return files


def cached_files(text: str, stores: Stores) -> list[str]:
    """The paths of a split's files, or of all splits'."""
    with _loading(text) as arguments:
        if revision := arguments["revision"]:
            arguments["revision"] = _commit_of(str(arguments["path"]), revision, stores)
        return stores.retry(f"could not fetch input {text}: the hub", text, lambda: _load(arguments))


@contextmanager
def _loading(text: str) -> Iterator[dict[str, str | None]]:
    """Gives the arguments of `load_dataset`."""
    if not (parts := _NAME.fullmatch(text)):
        raise BadJobError(f"input {text} must have the form {FORM}")
    try:
        with redirect_stdout(sys.stderr):
            yield {key: value or None for key, value in parts.groupdict().items()}
    except JobError:
        raise
    except Exception as error:
        cause = one_line(f"{error} {error.__cause__ or ''}")
        raise BadJobError(f"cannot load input {text}, which has the form {FORM}: {cause}") from error


def _has_features(file: FoundFile, declared: Any) -> bool:
    """A card may declare columns, or classes for their numbers, that the files do not have."""
    import datasets

    if not declared:
        return True
    with opened(file.location, file.entry) as parquet:
        own = datasets.Features.from_arrow_schema(parquet.schema_arrow)
    has_classes = (name for name in declared if "ClassLabel" in repr(declared[name]))
    return own.keys() == declared.keys() and all(own[name] == declared[name] for name in has_classes)


def roots(text: str) -> list[str]:
    """Where `datasets` leaves the media files that a dataset's rows name."""
    import datasets
    from huggingface_hub import constants

    name = parts["path"] if (parts := _NAME.fullmatch(text)) else ""
    unpacked = [datasets.config.DOWNLOADED_DATASETS_PATH, datasets.config.EXTRACTED_DATASETS_PATH]
    own = Path(name) if Path(name).is_dir() else Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
    return [*(str(Path(path).absolute()) for path in (own, *unpacked)), "hf://datasets/"]


def _commit_of(name: str, revision: str, stores: Stores) -> str:
    import huggingface_hub

    from shardgen.stores.hub import retry_hub

    if Path(name).is_dir():
        raise ValueError("a revision applies to hub datasets, and this is a local folder")
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    if huggingface_hub.is_offline_mode():
        raise ValueError("offline, a branch or a tag cannot be looked up; give the commit's hash")
    look_up = partial(huggingface_hub.dataset_info, name, revision=revision)
    return str(retry_hub(stores, f"could not fetch dataset {name}: the hub", look_up).sha)


@contextmanager
def _through_datasets() -> Iterator[Any]:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even a local folder to a server
    try:
        yield datasets
    except Exception as error:
        # hf_xet reports a failed download as a bare RuntimeError.
        is_xet = type(error) is RuntimeError and re.search("CAS |Reqwest|Data processing error", str(error))
        if transient := transient_download_fault(error) or (is_xet and error):
            raise TransientError(describe(transient)) from error
        raise


def _builder(name: str, config: str | None, revision: str | None, is_pinned: bool) -> Any:
    with _through_datasets() as datasets:
        builder = datasets.load_dataset_builder(name, config, revision=revision)
    if is_pinned and type(builder).__name__ == "Cache":  # what `datasets` falls back on
        raise TransientError("it cannot be reached")
    return builder


def _load(arguments: Mapping[str, str | None]) -> list[str]:
    with _through_datasets() as datasets:
        loaded = datasets.load_dataset(**arguments)
    splits = loaded.values() if isinstance(loaded, dict) else [loaded]
    files = [file["filename"] for split in splits for file in split.cache_files]
    # When the hub fails, `datasets` takes its latest cached copy, of any revision. A copy's folder is its commit.
    if (commit := arguments["revision"]) and any(Path(file).parent.name != commit for file in files):
        raise TransientError(f"it cannot be reached, and the latest cached copy is not of commit {commit}")
    return files


def follow_versions(known: Mapping[str, str], roots: Collection[str]) -> dict[str, str]:
    """Another version of a dataset has a new root. That takes the old one's label, so its rows are compared."""

    def dataset_of(root: str) -> str | None:
        return found[1] if (found := _CACHED.fullmatch(root) or _STREAMED.fullmatch(root)) else None

    now = {dataset_of(root): root for root in roots if root not in known and dataset_of(root)}
    return {root if root in roots else now.get(dataset_of(root), root): label for root, label in known.items()}
