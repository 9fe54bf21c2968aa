"""Detecting an answer that is stuck in a loop."""

from collections.abc import Callable, Sequence

LONGEST_PERIOD = 256
MIN_REPEATS = 4
MIN_TOKENS = 64
# Tables and columns of numbers may truly repeat a cell or a line for a while.
MIN_TOKENS_IN_A_TABLE = 256
CHECKED_EVERY = 4


def is_looping(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
    """Whether the tokens end in many exact repeats of one stretch. Numbered or differing lines never do."""
    if len(tokens) < MIN_TOKENS or len(tokens) % CHECKED_EVERY:
        return False

    def repeats_for(length: int, period: int) -> bool:
        return length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]

    for period in range(1, min(LONGEST_PERIOD, len(tokens) // MIN_REPEATS) + 1):
        if tokens[-1] == tokens[-1 - period] and repeats_for(max(MIN_TOKENS, MIN_REPEATS * period), period):
            text = decode(tokens[-period:])
            is_table = period > 1 and ("|" in text or "\t" in text or not any(map(str.isalpha, text)))
            return not is_table or repeats_for(max(MIN_TOKENS_IN_A_TABLE, MIN_REPEATS * period), period)
    return False
