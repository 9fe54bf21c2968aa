"""S3, and any other store that fsspec knows."""

import errno
import ftplib
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import fsspec

from shardgen.errors import BadJobError, describe, exception_chain, one_line
from shardgen.stores.base import Entry, TransientError, Wanted

# What stores call a file's version, the surest first.
VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified", "modify", "created")
BAD_CREDENTIALS = ("NoCredentials", "PartialCredentials", "InvalidAccessKeyId", "SignatureDoesNotMatch")
# These come with a status that otherwise means a lasting fault.
PASSING_CODES = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed", "RequestTimeout", "IncompleteBody")
PASSING_STATUSES = (408, 409, 429)
LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
MISUSE = (ValueError, TypeError, NotImplementedError, ftplib.error_perm)


class RemoteStore:
    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0]
        options: dict[str, Any] = {"use_listings_cache": False}
        if scheme in ("s3", "s3a"):
            # Retries are ours, so that they are logged and a stop can end them. One request reads a whole file.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options |= {"config_kwargs": {"retries": {"max_attempts": 0}} | configured, "max_concurrency": 1}
        try:
            with _sorted_errors():
                fsspec.get_filesystem_class(scheme)
        except OSError as error:
            raise BadJobError(f"{scheme}:// is not a store that fsspec knows") from error
        with _sorted_errors():
            self._files = fsspec.url_to_fs(url, **options)[0]
        if scheme in ("s3", "s3a"):
            self._files.retries = 1

    def stat(self, url: str) -> Entry:
        with _sorted_errors():
            return _entry(self._files.info(self._path(url)))

    def entries(self, url: str, wanted: Wanted) -> list[Entry]:
        # Not `find` or `glob`, which take a listing that failed for an empty one.
        with _sorted_errors():
            found = self._files.ls(self._path(url), detail=True)
        folder = self._path(url).strip("/")
        entries = [_entry(info) for info in found if info["name"].strip("/") != folder]
        return [entry for entry in entries if entry.is_folder or wanted(entry.name)]

    def read(self, url: str, start: int | None, stop: int | None) -> bytes:
        with _sorted_errors():
            return bytes(self._files.cat_file(self._path(url), start=start, end=stop))

    def put(self, url: str, content: IO[bytes], scratch: str, replace: bool) -> None:
        path = self._path(url)
        if not self._files.async_impl:  # the kinds that have real folders
            with _sorted_errors():
                self._files.makedirs(self._files._parent(path), exist_ok=True)
        data = content.read()  # not streamed: a stream that is cut short commits the part that it has
        try:
            with _sorted_errors():
                self._files.pipe_file(path, data, mode="overwrite" if replace else "create")
        except OSError as error:
            if any(_status(cause) == 412 for cause in exception_chain(error)):
                raise FileExistsError(errno.EEXIST, "another worker wrote it first") from error
            raise

    def delete(self, url: str) -> None:
        with _sorted_errors():
            self._files.rm_file(self._path(url))

    def _path(self, url: str) -> str:
        return str(self._files._strip_protocol(url))


def _entry(info: Mapping[str, Any]) -> Entry:
    size = info.get("size") or 0
    # A store that tells of no version gets a new stamp each time, and so its files are always compared.
    version = str(next(filter(None, map(info.get, VERSION_FIELDS)), uuid.uuid4().hex)).strip('"')
    name = info["name"].partition("?")[0] if info["name"].startswith("http") and "://" in info["name"] else info["name"]
    return Entry(name.rstrip("/").rpartition("/")[2], info["type"] == "directory", size, f"{size}:{version}")


@contextmanager
def _sorted_errors() -> Iterator[None]:
    """Stores raise a little of everything. What is not known to last is passing, so that no row is blamed for it."""
    try:
        yield
    except ImportError as error:
        raise BadJobError(f"a store's package is missing: {error} (S3 is in shardgen's extra `s3`)") from error
    except MemoryError:
        raise
    except Exception as error:
        chain = list(exception_chain(error))
        text, status = " ".join(map(repr, chain)), next(filter(None, map(_status, chain)), 0)
        if any(code in text for code in BAD_CREDENTIALS):
            raise BadJobError(f"the store does not accept this job's credentials: {describe(error)}") from error
        # fsspec's HTTP store reports a lost connection as a missing file.
        unreachable = any(isinstance(cause, ConnectionError | TimeoutError) for cause in chain)
        lasting = 400 <= status < 500 and status not in PASSING_STATUSES if status else _is_lasting(error)
        if unreachable or not lasting or any(code in text for code in PASSING_CODES):
            raise TransientError(describe(error)) from error
        if isinstance(error, FileNotFoundError) and status in (0, 404):
            raise FileNotFoundError(errno.ENOENT, "no such file, folder or bucket") from error
        number = errno.EEXIST if isinstance(error, FileExistsError) else errno.EINVAL
        raise OSError(number, one_line(str(error) or type(error).__name__)) from error


def _is_lasting(error: Exception) -> bool:
    return isinstance(error, LASTING + MISUSE) or type(error).__name__ == "ParamValidationError"


def _status(error: BaseException) -> int:
    """Of the HTTP response behind an error, whichever library raised it."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    found = (getattr(owner, name, None) for owner in (error, response) for name in ("status_code", "status", "code"))
    return next((status for status in found if isinstance(status, int) and 100 <= status < 600), 0)
