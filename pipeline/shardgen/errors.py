"""Failures that users are told about, and the exit code of each."""

import difflib
import errno
import io
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from enum import IntEnum
from typing import TextIO

from shardgen.causes import Cause

MAX_CAUSE_LENGTH = 600


class ExitCode(IntEnum):
    DONE = 0
    FAULT = 1
    BAD_JOB = 2
    UNFIT_MACHINE = 3
    ROWS_FAILED = 4
    STOPPED = 75


class JobError(Exception):
    """Ends the job with its message and no traceback."""

    exit_code = ExitCode.FAULT


class BadJobError(JobError, ValueError):
    """A setting, an input file or the output folder is wrong, so running again cannot help."""

    exit_code = ExitCode.BAD_JOB


class UnfitMachineError(JobError, RuntimeError):
    """This machine cannot run what was required."""

    exit_code = ExitCode.UNFIT_MACHINE


class RowsFailedError(JobError):
    """More rows failed than the job allows."""

    exit_code = ExitCode.ROWS_FAILED


class BrokenDeviceError(JobError):
    """After some CUDA errors every later call in the process fails too."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"the CUDA context is broken, so this worker stops: {describe(error)}")


class StoppedError(JobError):
    """A signal or the deadline has ended the run."""

    exit_code = ExitCode.STOPPED


class Stopped(BaseException):
    """Unwinds a thread when the run is cancelled. It is not an Exception, so it is never blamed on a row."""


class InvalidRowError(Exception):
    """One row cannot be made a request. The job goes on."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def unfit_options(error: BadJobError) -> InvalidRowError:
    """What would be the job's fault in its settings is only the row's in that row's options."""
    return InvalidRowError("bad_value", f"the request's options cannot be followed: {error}")


@contextmanager
def row_guard(cause: Cause, problem: str) -> Iterator[None]:
    """For all code that touches a row's content. Whatever that makes it raise costs the row, and not the job."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InvalidRowError | JobError) or is_out_of_memory(error):
            raise
        raise InvalidRowError(cause, f"{problem}: {describe(error)}") from error


def escaped(name: str) -> str:
    """A file's name, with each byte that is not UTF-8 written like `\\xe9`."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_utf8(text: str) -> bool:
    """Python passes on a name's or an argument's undecodable bytes as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in text)


def is_mount_fault(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE)


def is_transient(error: BaseException) -> bool:
    """Whether a disk, a mount or memory failed in a way that may not happen again."""
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return isinstance(error, MemoryError) or is_full or is_mount_fault(error)


def http_status(error: BaseException) -> int:
    """Of the HTTP response behind an error or its causes, whichever library raised it. 0 if there is none."""
    for cause in exception_chain(error):
        if isinstance(response := getattr(cause, "response", None), Mapping):
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            found = [
                getattr(one, name, None) for one in (cause, response) for name in ("status_code", "status", "code")
            ]
        if status := next((status for status in found if isinstance(status, int) and 100 <= status < 600), 0):
            return status
    return 0


def is_transient_status(status: int) -> bool:
    """Whether the same HTTP request may succeed later. Stores, hubs and media hosts all follow this rule."""
    return status >= 500 or status in (408, 429)


def told_to_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a reply asks for: in Retry-After, as a number or a date, or in a RateLimit that is used up."""
    if found := re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", "")):
        return float(found[1]) + 1  # it is rounded down
    with suppress(ValueError):
        return max(0, float(headers.get("Retry-After", "")))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time())
    return 0


def transient_download_fault(error: BaseException) -> BaseException | None:
    """The cause of a failed download, if another try may succeed."""
    for cause in exception_chain(error):
        # By name, since the hub's HTTP library differs between its releases.
        unreachable = any(kind.__name__ in ("TransportError", "ConnectionError") for kind in type(cause).__mro__)
        if unreachable or is_transient(cause):
            return cause
    return error if is_transient_status(http_status(error)) else None


def exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def without_secrets(text: str) -> str:
    """With each URL's password and query taken out. A URL's path may have spaces."""
    text = re.sub(r"(?<=://)[^\s/@]*:[^\s@]*@", "", text)
    return re.sub(r"(?i)(https?://[^?\n]{0,4096})\?[^\s\"']+", r"\1", text)


def shown(path: object) -> str:
    """A path or a URL for a message. Use it where the URL's end is known, as its query may have spaces too."""
    return without_secrets(re.sub(r"(?is)^(\s*(?:https?:)?//[^?]*)\?.*", r"\1", str(path)))


def two_readings(subject: str, *readings: tuple[str, str]) -> BadJobError:
    """Each reading is what the user may mean, and what to do if so."""
    return BadJobError(" ".join([f"{subject}.", *(f"{meant}, {action}." for meant, action in readings)]))


def one_line(text: str) -> str:
    """Text from a library or a row, made short, encodable and safe for an event or a result file."""
    line = without_secrets(" ".join(text[: 20 * MAX_CAUSE_LENGTH].encode(errors="replace").decode().split()))
    return line if len(line) <= MAX_CAUSE_LENGTH else line[: MAX_CAUSE_LENGTH - 3] + "..."


def printable(text: str) -> str:
    """File names and errors come from users' data, and must not steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def escape_unencodable(stream: TextIO) -> None:
    """A character that the stream's encoding lacks must not end a job. Standard error escapes these already."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def and_others(first: object, files: int) -> str:
    return str(first) if files == 1 else f"{first} (like {counted(files - 1, 'other file')})"


def describe(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message about an unknown name; empty when no known name is near."""
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def is_out_of_memory(error: BaseException) -> bool:
    # Only torch's CUDA allocator has an exception class for this.
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "bad_alloc")
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError | OSError) and any(sign in str(error).lower() for sign in signs))
    )
