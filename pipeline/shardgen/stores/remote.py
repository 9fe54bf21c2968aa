"""S3, and any other store that fsspec knows."""

import errno
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec

from shardgen.errors import BadJobError, exception_chain, http_status
from shardgen.stores.base import Entry, TransientError, Wanted
from shardgen.stores.faults import CredentialsError, sorted_error

# What stores call a file's version, the surest first.
VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified", "modify", "created")
MAX_PUT_IN_MEMORY_BYTES = 64 << 20


class RemoteStore:
    def __init__(self, url: str) -> None:
        self._url, self._scheme = url, url.partition("://")[0]
        self._is_s3 = self._scheme in ("s3", "s3a")
        try:
            with self._sorted_errors(url):
                fsspec.get_filesystem_class(self._scheme)
        except OSError as error:
            raise BadJobError(f"{self._scheme}:// is not a store that fsspec knows") from error
        self._connection: Any = None

    @property
    def _files(self) -> Any:
        if (files := self._connection) is None:
            options: dict[str, Any] = {"use_listings_cache": False}
            if self._is_s3:
                # Retries are ours, so that they are logged and a stop can end them. One request reads a whole file.
                configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
                options |= {"config_kwargs": {"retries": {"max_attempts": 0}} | configured, "max_concurrency": 1}
            files = fsspec.url_to_fs(self._url, **options)[0]
            if self._is_s3:
                files.retries = 1
            self._connection = files
        return files

    def stat(self, url: str) -> Entry:
        try:
            with self._sorted_errors(url):
                return _entry(self._files.info(self._path(url)))
        except OSError as error:
            if not self._is_s3 or isinstance(error, FileNotFoundError):
                raise
        # The answer to a HEAD has no body, and so gives no reason. A GET's does, if the fault is a passing one.
        try:
            self.read(url, 0, 1)
        except OSError as error:
            # A role that is limited to `out/*` may not ask about the key `out`, but may list what is below it.
            if (below := self._first_key(url, "/")) is not None and (below or self._first_key(url) is None):
                return Entry(url.rpartition("/")[2], is_folder=True)
            raise error from None
        raise TransientError("the store refused a HEAD request, and then answered a GET")

    def entries(self, url: str, wanted: Wanted) -> list[Entry]:
        # Not `find` or `glob`, which take a listing that failed for an empty one.
        with self._sorted_errors(url):
            found = self._files.ls(self._path(url), detail=True)
            folder = self._path(url).strip("/")
        entries = [_entry(info) for info in found if info["name"].strip("/") != folder]
        return [entry for entry in entries if entry.is_folder or wanted(entry.name)]

    def read(self, url: str, start: int | None, stop: int | None) -> bytes:
        try:
            with self._sorted_errors(url):
                return bytes(self._files.cat_file(self._path(url), start=start, end=stop))
        except PermissionError:
            # S3 says the same of a key that does not exist, to a role that may list only some prefixes.
            if self._is_s3 and self._first_key(url) == "":
                raise FileNotFoundError(errno.ENOENT, "no such file") from None
            raise

    def put(self, url: str, content: IO[bytes], scratch: str, replace: bool) -> None:
        with self._sorted_errors(url):
            path = self._path(url)
            if not self._files.async_impl:  # the kinds that have real folders
                self._files.makedirs(self._files._parent(path), exist_ok=True)
        # Whole before the upload starts: a stream that is cut short commits the part that it has.
        with tempfile.SpooledTemporaryFile(MAX_PUT_IN_MEMORY_BYTES) as whole:
            shutil.copyfileobj(content, whole)
            is_large, mode = whole.tell() > MAX_PUT_IN_MEMORY_BYTES, "overwrite" if replace else "create"
            whole.seek(0)
            try:
                with self._sorted_errors(url):
                    if is_large:
                        self._files.put_file(f"/dev/fd/{whole.fileno()}", path, mode=mode)
                    else:
                        self._files.pipe_file(path, whole.read(), mode=mode)
            except OSError as error:
                if any(http_status(cause) == 412 for cause in exception_chain(error)):
                    raise FileExistsError(errno.EEXIST, "another worker wrote it first") from error
                raise

    def delete(self, url: str) -> None:
        with self._sorted_errors(url):
            self._files.rm_file(self._path(url))

    def _first_key(self, url: str, ending: str = "") -> str | None:
        """The first S3 key that starts like the URL's. Empty if there is none, and None if the role may not ask."""
        bucket, key, _ = self._files.split_path(url)
        with suppress(OSError), self._sorted_errors(url):
            listing = self._files.call_s3("list_objects_v2", Bucket=bucket, Prefix=key + ending, MaxKeys=1)
            return next((found["Key"] for found in listing.get("Contents", ())), "")
        return None

    def _path(self, url: str) -> str:
        return str(self._files._strip_protocol(url))

    @contextmanager
    def _sorted_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(ours := sorted_error(error, url), CredentialsError):
                # A client keeps the credentials that it started with, or their absence.
                fsspec.get_filesystem_class(self._scheme).clear_instance_cache()
                self._connection = None
            raise ours from error


def _entry(info: Mapping[str, Any]) -> Entry:
    size = info.get("size") or 0
    # A store that tells of no version gets a new stamp each time, and so its files are always compared.
    version = str(next(filter(None, map(info.get, VERSION_FIELDS)), uuid.uuid4().hex)).strip('"')
    name = info["name"].partition("?")[0] if info["name"].startswith("http") and "://" in info["name"] else info["name"]
    return Entry(name.rstrip("/").rpartition("/")[2], info["type"] == "directory", size, f"{size}:{version}")
