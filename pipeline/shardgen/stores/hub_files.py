"""The files of hub datasets, as `hf://datasets/OWNER/NAME@COMMIT/PATH`.

The hub limits the requests for files, and answers each with an address on its CDN, which has no such limit. So a file
costs one request to the hub, however many pieces it is read in. A commit's files never change.
"""

import errno
import re
from functools import lru_cache, partial
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import errors, utils

from shardgen.errors import is_transient_status
from shardgen.stores.base import Entry
from shardgen.stores.hub import retry_hub
from shardgen.stores.location import Location
from shardgen.stores.remote import RemoteStore

PINNED = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)@(?P<commit>[0-9a-f]{40})(/(?P<path>.+))?", re.DOTALL)
READING_S = 60


def _entry_of(path: str, size: int, digest: str) -> Entry:
    """The stamp has the content's digest, so a file that another commit has too is known to be the same."""
    return Entry(path.rpartition("/")[2], False, size, f"{size}:{digest}")


def files_of(root: Location, subject: str) -> dict[str, Entry]:
    """By path, all files of a commit."""
    name, _, commit = root.path[1:].partition("@")
    tree = partial(huggingface_hub.list_repo_tree, name, recursive=True, revision=commit, repo_type="dataset")
    files = (
        one
        for one in retry_hub(root.stores, subject, lambda: list(tree()))
        if isinstance(one, huggingface_hub.RepoFile)
    )
    return {one.path: _entry_of(one.path, one.size, one.lfs.sha256 if one.lfs else one.blob_id) for one in files}


class HubFiles(RemoteStore):
    """Folders, and files on a branch, are left to fsspec."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._resolved = lru_cache(maxsize=4096)(_resolve)

    def stat(self, url: str) -> Entry:
        with self._sorted_errors(url):
            found = self._resolved(url)
        return _entry_of(url, found.size or 0, found.etag or "") if found else super().stat(url)

    def read(self, url: str, start: int | None, stop: int | None) -> bytes:
        if not PINNED.fullmatch(url):
            return super().read(url, start, stop)
        with self._sorted_errors(url):
            for is_fresh in (False, True):
                if not (found := self._resolved(url)):
                    raise FileNotFoundError(errno.ENOENT, "no such file")
                first, end = start or 0, min(found.size or 0, found.size or 0 if stop is None else stop)
                if first >= end:
                    return b""
                is_on_hub = urlsplit(found.location)[:2] == urlsplit(huggingface_hub.constants.ENDPOINT)[:2]
                headers = utils.build_hf_headers(token=None if is_on_hub else False)
                headers |= {"Range": f"bytes={first}-{end - 1}", "Accept-Encoding": "identity"}
                reply = huggingface_hub.get_session().get(found.location, headers=headers, timeout=READING_S)
                if reply.status_code < 400 or is_fresh or is_transient_status(reply.status_code):
                    break
                self._resolved.cache_clear()  # a signed address lasts about an hour
            utils.hf_raise_for_status(reply)
            return bytes(reply.content if reply.status_code == 206 else reply.content[first:end])


def _resolve(url: str) -> huggingface_hub.HfFileMetadata | None:
    if not (parts := PINNED.fullmatch(url)) or not parts["path"]:
        return None
    address = huggingface_hub.hf_hub_url(parts["name"], parts["path"], repo_type="dataset", revision=parts["commit"])
    try:
        # By default the library asks for Xet's description of the file, which comes with no address.
        return huggingface_hub.get_hf_file_metadata(address, headers={"Accept": "*/*"})
    except errors.RemoteEntryNotFoundError:
        return None
