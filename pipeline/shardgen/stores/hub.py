"""Fetching a model's files from the Hugging Face hub.

transformers takes an optional file that it cannot reach for one that does not exist, and would then run without a chat
template or an end token. So it is only ever given a folder that has been checked against the commit's list of files.
"""

import glob
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import errors

from shardgen.errors import JobError, describe, exception_chain, http_status, is_transient, is_transient_status
from shardgen.stores.base import TransientError
from shardgen.stores.location import Stores

T = TypeVar("T")
# Configs, tokenizers and templates. A few processors keep some of them in a folder of their own.
SETTINGS_FILE = re.compile(
    r"([^/]*(token|template|processor)[^/]*/)?"
    r"([^/]*\.(jinja|model|tiktoken|spm)|(merges|vocab|token)[^/]*|[^/]*(config|token|vocab|template|tekken)[^/]*\.json)"
)
ANY_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|onnx(_data)?|gguf|h5|msgpack|ot|tflite)")
# In transformers' and peft's order of preference. A repository may hold its weights in several formats.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class Snapshot(NamedTuple):
    folder: Path
    commit: str | None  # None for a local folder


def fetch_snapshot(
    name: str, revision: str | None, config: str, weights: Collection[str], with_code: bool, stores: Stores
) -> Snapshot:
    """Of `weights`, the first that the commit has is fetched, with its shards. Cached files cost no request."""

    def retried(operation: Callable[[], T]) -> T:
        return retry_hub(stores, f"could not fetch {name}: the hub", operation)

    path = Path(retried(lambda: huggingface_hub.hf_hub_download(name, config, revision=revision)))
    folder, commit = path.parent, path.parent.name
    listed = retried(lambda: _file_names(name, folder))
    names = [
        file for file in listed if SETTINGS_FILE.fullmatch(file) or (with_code and not ANY_WEIGHTS.fullmatch(file))
    ]
    if weights and (named := json.loads(path.read_bytes()).get("transformers_weights")):
        weights = [named]
    names += [file for file in weights if file in listed][:1]
    retried(lambda: _download(name, folder, names))
    if names and names[-1] in weights and names[-1].endswith(".index.json"):
        shards = set(json.loads((folder / names[-1]).read_bytes())["weight_map"].values())
        retried(lambda: _download(name, folder, [file for file in listed if file in shards]))
    return Snapshot(folder, commit)


def retry_hub(stores: Stores, subject: str, operation: Callable[[], T]) -> T:
    """The hub's libraries raise many kinds, down to a bare RuntimeError. What is not known to last is retried."""

    def attempt() -> T:
        try:
            return operation()
        except Exception as error:
            chain = list(exception_chain(error))
            if any(map(is_transient, chain)):  # a full disk, which waiting does not empty
                raise JobError(f"{subject}'s files cannot be stored: {describe(error)}") from error
            is_refused = (status := http_status(error)) >= 400 and not is_transient_status(status)
            is_local = isinstance(error, errors.HFValidationError | JobError) or getattr(error, "filename", None)
            if is_refused or is_local or huggingface_hub.is_offline_mode():
                raise
            raise TransientError(describe([error, *filter(http_status, chain)][-1])) from error

    return stores.retry(subject, huggingface_hub.constants.ENDPOINT, attempt)


def _file_names(name: str, folder: Path) -> list[str]:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)]
    if huggingface_hub.is_offline_mode():  # the user vouches for the cache
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return huggingface_hub.list_repo_files(name, revision=folder.name)


def _download(name: str, folder: Path, files: list[str]) -> None:
    if all((folder / file).is_file() for file in files):  # some versions would list the commit, even offline
        return
    huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=list(map(glob.escape, files)))
    # That call returns whatever is cached if it cannot list the commit.
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise ConnectionError(f"{missing[0]} did not arrive")
