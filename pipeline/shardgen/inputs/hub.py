"""`hf:NAME` inputs: `datasets` fetches and converts them, and the Arrow files in its cache are then read like any."""

import re
import sys
from collections.abc import Collection, Mapping
from contextlib import redirect_stdout

from shardgen.errors import BadJobError, JobError, describe, exception_chain, is_transient_download_fault, one_line

FORM = "hf:NAME[@REVISION][:CONFIG[:SPLIT]]"
_NAME = re.compile(r"hf:(?P<path>[^@:]+)(@(?P<revision>[^:]+))?(:(?P<name>[^:]*)(:(?P<split>\w[\w.-]*))?)?")

# In the cache: a dataset's folder, its config with a hash of the options, its version, and a hash of its contents.
_CACHED = re.compile(r"(.*/[^/]+?)(?:-[0-9a-f]{16})?/\d+\.\d+\.\d+/[0-9a-f]{16,}")


def is_hub_name(text: str) -> bool:
    return text.startswith("hf:") and not text.startswith("hf://")  # that is a file in fsspec's store


def cached_files(text: str) -> list[str]:
    """The paths of a split's files, or of all splits'."""
    if not (parts := _NAME.fullmatch(text)):
        raise BadJobError(f"input {text} must have the form {FORM}")
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even a local folder to a server
    try:
        with redirect_stdout(sys.stderr):
            loaded = datasets.load_dataset(**{key: value or None for key, value in parts.groupdict().items()})
    except Exception as error:
        if transient := next(filter(is_transient_download_fault, exception_chain(error)), None):
            raise JobError(f"could not fetch input {text}: {describe(transient)}") from error
        cause = one_line(f"{error} {error.__cause__ or ''}")
        raise BadJobError(f"cannot load input {text}, which has the form {FORM}: {cause}") from error
    splits = loaded.values() if isinstance(loaded, dict) else [loaded]
    return [file["filename"] for split in splits for file in split.cache_files]


def follow_versions(known: Mapping[str, str], roots: Collection[str]) -> dict[str, str]:
    """A changed dataset is cached in a new folder. That takes the old one's label, so its rows are compared."""
    now = {cached[1]: root for root in roots if root not in known and (cached := _CACHED.fullmatch(root))}
    return {
        now.get(cached[1], root) if root not in roots and (cached := _CACHED.fullmatch(root)) else root: label
        for root, label in known.items()
    }
