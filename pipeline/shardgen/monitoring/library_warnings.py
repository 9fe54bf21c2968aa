"""Libraries' warnings as events, in place of stray text on standard error."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from shardgen.causes import message_pattern
from shardgen.errors import JobError, one_line
from shardgen.types.events import Emit

# A host program's own loggers are left alone.
LIBRARIES = {
    *("accelerate", "aiobotocore", "botocore", "datasets", "fla", "fsspec", "huggingface_hub", "kernels", "libav"),
    *("peft", "PIL", "s3fs", "torch", "transformers", "triton", "urllib3"),
}
MAX_KINDS = 50

_listeners: list[tuple[Emit, set[str]]] = []  # the runs in this process, each with the kinds that it has told of


@contextmanager
def warnings_as_events(emit: Emit) -> Iterator[None]:
    """Each kind of warning is sent once."""
    make_record, show_warning = logging.getLogRecordFactory(), warnings.showwarning

    def making(*arguments: Any, **options: Any) -> logging.LogRecord:
        # Libraries add handlers of their own as they are imported, so only here are all records seen.
        record = make_record(*arguments, **options)
        library = (record.name or "").partition(".")[0]
        if library in LIBRARIES and record.levelno >= logging.WARNING:
            with suppress(TypeError, ValueError):  # its arguments do not fit its message
                record.levelno = (
                    -1 if report_warning(library, record.getMessage()) else record.levelno
                )  # below every handler's
        return record

    def showing(message: Warning | str, category: type[Warning], filename: str, *more: Any, **options: Any) -> None:
        library = next((part for part in PurePath(filename).parts if part in LIBRARIES), "python")
        if not report_warning(library, f"{category.__name__}: {message}"):
            show_warning(message, category, filename, *more, **options)

    _listeners.append(listener := (emit, set[str]()))
    logging.setLogRecordFactory(making)
    warnings.showwarning = showing
    try:
        yield
    finally:
        _listeners.remove(listener)
        logging.setLogRecordFactory(make_record)
        warnings.showwarning = show_warning


def report_warning(library: str, text: str) -> bool:
    """Sends a warning to the innermost run, unless it has had one of its kind. Returns whether there is a run."""
    for emit, told in _listeners[-1:]:
        if (kind := message_pattern(message := one_line(text))) not in told and len(told) < MAX_KINDS:
            told.add(kind)
            with suppress(JobError):
                emit("library_warning", "warning", library=library, message=message)
    return bool(_listeners)
