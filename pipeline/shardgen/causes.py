"""Why a row is not `ok`, as a code. Errors are grouped and judged by the code, so their wording is free to change."""

import re
from collections import Counter
from typing import Literal

# Output folders store these codes, and docs/reference/results.md lists them. Add codes, but never rename one.
Cause = Literal[
    "bad_line",
    "bad_value",
    "bad_messages",
    "missing_value",
    "too_large",
    "context_length",
    "processor_error",
    "media_not_found",
    "media_unreadable",
    "media_undecodable",
    "media_not_allowed",
    "media_unsupported",
    "media_opted_out",
    "option_unsupported",
    "out_of_memory",
    "model_error",
    "non_finite_logits",
    "json_schema",
    "crash",
    "token_limit",
    "loop",
    "unclosed_thinking",
    "empty_answer",
    "no_choice",
    "expression",
    "require",
    "reject",
    "where",
    "when",
    "needs_answer",
    "blank",
    "no_pages",
    "refused",
]
MAX_GROUPS = 100


def message_pattern(text: str) -> str:
    """A message without its file names and numbers. It groups text that has no code, such as a library's warning."""
    return re.sub(r"\S*[\d/.]\S*", "", text)


class CauseCounts:
    """Counts errors by cause, and keeps an example of each. Logs, `status` and the report list the commonest."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, cause: Cause | None, error: str) -> None:
        group = cause or message_pattern(error)
        if group in self._counts or len(self._counts) < MAX_GROUPS:
            self._counts[group] += 1
            self._examples.setdefault(group, error)

    def commonest(self, limit: int) -> list[tuple[str, int]]:
        """Returns an example and a count for each."""
        return [(self._examples[group], count) for group, count in self._counts.most_common(limit)]
