"""`hf:NAME` inputs: `datasets` fetches and converts them, and the Arrow files in its cache are then read like any."""

import re
import sys
from collections.abc import Collection, Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from shardgen.errors import BadJobError, JobError, describe, one_line, transient_download_fault
from shardgen.stores.base import TransientError
from shardgen.stores.location import Stores

FORM = "hf:NAME[@REVISION][:CONFIG[:SPLIT]]"
_NAME = re.compile(r"hf:(?P<path>[^@:]+)(@(?P<revision>[^:]+))?(:(?P<name>[^:]*)(:(?P<split>\w[\w.-]*))?)?")

# In the cache: a dataset's folder, its config with a hash of the options, its version, and a hash of its contents.
_CACHED = re.compile(r"(.*/[^/]+?)(?:-[0-9a-f]{16})?/\d+\.\d+\.\d+/[0-9a-f]{16,}")


def is_hub_name(text: str) -> bool:
    return text.startswith("hf:") and not text.startswith("hf://")  # that is a file in fsspec's store


def cached_files(text: str, stores: Stores) -> list[str]:
    """The paths of a split's files, or of all splits'."""
    if not (parts := _NAME.fullmatch(text)):
        raise BadJobError(f"input {text} must have the form {FORM}")
    arguments = {key: value or None for key, value in parts.groupdict().items()}
    try:
        with redirect_stdout(sys.stderr):
            if parts["revision"]:
                arguments["revision"] = _commit_of(parts["path"], parts["revision"], stores)
            return stores.retry(f"could not fetch input {text}: the hub", text, lambda: _load(arguments))
    except JobError:
        raise
    except Exception as error:
        cause = one_line(f"{error} {error.__cause__ or ''}")
        raise BadJobError(f"cannot load input {text}, which has the form {FORM}: {cause}") from error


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


def _load(arguments: Mapping[str, str | None]) -> list[str]:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even a local folder to a server
    try:
        loaded = datasets.load_dataset(**arguments)
    except Exception as error:
        # hf_xet reports a failed download as a bare RuntimeError.
        is_xet = type(error) is RuntimeError and re.search("CAS |Reqwest|Data processing error", str(error))
        if transient := transient_download_fault(error) or (is_xet and error):
            raise TransientError(describe(transient)) from error
        raise
    splits = loaded.values() if isinstance(loaded, dict) else [loaded]
    files = [file["filename"] for split in splits for file in split.cache_files]
    # When the hub fails, `datasets` takes its latest cached copy, of any revision. A copy's folder is its commit.
    if (commit := arguments["revision"]) and any(Path(file).parent.name != commit for file in files):
        raise TransientError(f"it cannot be reached, and the latest cached copy is not of commit {commit}")
    return files


def follow_versions(known: Mapping[str, str], roots: Collection[str]) -> dict[str, str]:
    """A changed dataset is cached in a new folder. That takes the old one's label, so its rows are compared."""
    now = {cached[1]: root for root in roots if root not in known and (cached := _CACHED.fullmatch(root))}
    return {
        now.get(cached[1], root) if root not in roots and (cached := _CACHED.fullmatch(root)) else root: label
        for root, label in known.items()
    }
