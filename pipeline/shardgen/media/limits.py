"""The most that one row may ask for. Each is checked before the memory is spent, and is listed in the docs."""

from shardgen.errors import InvalidRowError

MAX_PIXELS = 2**28  # of a picture or a frame; phones take 200 million
MAX_ROW_PIXELS = 2**30  # of a row's pictures together
MAX_ROW_MEDIA = 1024
MAX_PNG_TEXT_BYTES = 2**26
MAX_CHARACTERS = 2**23
# No real text averages this many, so a longer one cannot fit the context and need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 64


def require_within(amount: int, limit: int, unit: str, subject: str) -> None:
    if amount > limit:
        raise InvalidRowError(
            "too_large", f"{subject} is too large: it has {amount:,} {unit}, and the limit is {limit:,}"
        )
