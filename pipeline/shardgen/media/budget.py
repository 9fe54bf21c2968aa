"""One budget for the memory that all rows take while their media is decoded and processed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# Measured: a decoder's copy, the RGB picture, and a processor's tensors before it shrinks them.
BYTES_PER_PIXEL = 16
# A row this small takes no part, which spares most rows a round trip from a helper process.
FREE_PIXELS = 1 << 20

Reserve = Callable[[int], None]  # raises a row's share to so many pixels in all, and waits until there is room


class DecodeBudget:
    """The row that asked first never waits, so no two wait for each other. The peak is the budget plus one row."""

    def __init__(self, max_bytes: int, waiting: Callable[[], AbstractContextManager[object]]) -> None:
        self._max_pixels, self._waiting = max_bytes // BYTES_PER_PIXEL, waiting
        self._shares: dict[object, int] = {}  # in the order of their first request
        self._changed = threading.Condition()

    @contextmanager
    def row(self) -> Iterator[Reserve]:
        row, shares = object(), self._shares

        def reserve(pixels: int) -> None:
            if pixels <= shares.get(row, FREE_PIXELS):
                return
            with self._changed, self._waiting():
                more = pixels - shares.setdefault(row, 0)
                self._changed.wait_for(
                    lambda: next(iter(shares)) is row or sum(shares.values()) + more <= self._max_pixels
                )
                shares[row] = pixels

        try:
            yield reserve
        finally:
            if row in shares:
                with self._changed:
                    del shares[row]
                    self._changed.notify_all()
