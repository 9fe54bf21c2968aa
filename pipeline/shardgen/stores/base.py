"""What every store can do. Each method is one try; `Location` adds the retries."""

from collections.abc import Callable
from typing import IO, NamedTuple, Protocol

Wanted = Callable[[str], bool]


class TransientError(Exception):
    """A store failed in a way that may not happen again."""


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int = 0
    stamp: str = ""  # the size with the time or ETag. The content is assumed unchanged while this is


class Store(Protocol):
    """An absent file or folder is FileNotFoundError, and another lasting failure some other OSError."""

    def stat(self, url: str) -> Entry: ...

    def entries(self, url: str, wanted: Wanted) -> list[Entry]:
        """A folder's folders, and those of its files whose names are wanted."""

    def read(self, url: str, start: int | None, stop: int | None) -> bytes: ...

    def put(self, url: str, content: IO[bytes], scratch: str, replace: bool) -> None:
        """Makes the file appear whole or not at all, durably. Without `replace`, FileExistsError if it is there.

        `scratch` is a folder of the same store in which readers do not look. Without one, the file is built beside
        its place under a hidden name, which the next try uses again.
        """

    def delete(self, url: str) -> None: ...
