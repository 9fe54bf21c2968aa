"""How any part of a run reports to its log."""

from typing import Any, Protocol

# Counters of work that was not done again.
SAVINGS = ("drafted_tokens", "accepted_tokens", "reused_prompt_tokens", "reused_images", "reused_answers")


class Emit(Protocol):
    def __call__(self, event: str, level: str = "info", **fields: Any) -> None: ...
