"""Who owns which page of the KV cache."""


class PagePool:
    """Freed pages go out again before untouched ones, so a CPU cache occupies only what it has needed."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.total, self.page_size = pages, page_size
        self._returned: list[int] = []
        self._touched = 0

    @property
    def free(self) -> int:
        return self.total - self._touched + len(self._returned)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def extend(self, pages: list[int], tokens: int) -> bool:
        """Grows `pages` to hold `tokens`. Returns False, having changed nothing, when too few are free."""
        missing = self.pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._returned:
                pages.append(self._returned.pop())
            else:
                pages.append(self._touched)
                self._touched += 1
        return True

    def release(self, pages: list[int]) -> None:
        self._returned += reversed(pages)
        pages.clear()
