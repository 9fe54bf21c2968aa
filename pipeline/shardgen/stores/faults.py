"""Telling a store's passing faults from its lasting ones. A wrong guess blames good rows, or blocks a job for ever."""

import errno
import ftplib
import re
from urllib.parse import unquote

from shardgen.errors import BadJobError, describe, exception_chain, http_status, is_transient_status, one_line
from shardgen.stores.base import TransientError

WRONG_CREDENTIALS = re.compile("PartialCredentials|InvalidAccessKeyId|SignatureDoesNotMatch")
# An instance's role can be absent for a moment, and its token is renewed from time to time.
STALE_CREDENTIALS = re.compile("NoCredentials|RetrievalError|ExpiredToken|TokenRefreshRequired|Invalid Credentials")
# These come with a status that otherwise means a lasting fault.
PASSING = re.compile(
    "Throttl|SlowDown|TooManyRequests|LimitExceeded|ThroughputExceeded|PriorRequestNotComplete|RequestTime"
    "|IncompleteBody|(?i:rate ?limit)"
)
CONFLICT = 409  # of two writes at once
LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
MISUSE = (ValueError, TypeError, NotImplementedError, ftplib.error_perm)


class CredentialsError(TransientError):
    """Another try needs new credentials."""


def sorted_error(error: Exception, url: str) -> Exception:
    """Stores raise a little of everything. What is not known to last is passing, so that no row is blamed for it."""
    if isinstance(error, ImportError):
        return BadJobError(f"a store's package is missing: {error} (S3 is in shardgen's extra `s3`)")
    chain = list(exception_chain(error))
    is_forbidden = any(type(one) is OSError and str(one).startswith("Forbidden") for one in chain)  # as gcsfs says it
    status = http_status(error) or (403 if is_forbidden else 0)
    # fsspec's HTTP store reports a lost connection as a missing file.
    unreachable = any(isinstance(cause, ConnectionError | TimeoutError) for cause in chain)
    if isinstance(error, FileNotFoundError) and status in (0, 404) and not unreachable:
        return FileNotFoundError(errno.ENOENT, "no such file, folder or bucket")
    reasons = " ".join(_reason(cause, url) for cause in chain)
    if WRONG_CREDENTIALS.search(reasons):
        return BadJobError(f"the store does not accept this job's credentials: {describe(error)}")
    if STALE_CREDENTIALS.search(reasons):
        return CredentialsError(describe(error))
    lasting = status >= 400 and status != CONFLICT and not is_transient_status(status) if status else _is_lasting(error)
    if unreachable or not lasting or PASSING.search(reasons):
        return TransientError(describe(error))
    number = errno.EEXIST if isinstance(error, FileExistsError) else errno.EACCES if status == 403 else errno.EINVAL
    return OSError(number, one_line(str(error) or type(error).__name__))


def _reason(error: BaseException, url: str) -> str:
    """Without the words of the URL, as a file may be called Throttle.jpg."""
    own_words = set(re.findall("[A-Za-z]+", url))
    words = re.findall("[A-Za-z]+", unquote(str(error)))
    return " ".join([type(error).__name__, *(word for word in words if word not in own_words)])


def _is_lasting(error: Exception) -> bool:
    return isinstance(error, LASTING + MISUSE) or type(error).__name__ == "ParamValidationError"
