"""A request as chat turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardgen.types.media import MediaRef

ANSWER_ROLES = (
    "assistant",
    "gpt",
    "chatgpt",
    "model",
    "bot",
    "bing",
    "bard",
    "function_call",
)  # what data sets call the model's turns
# Keys of a message or a part that say nothing to a model: notes for a trainer or a server, and earlier thinking,
# which templates leave out on purpose.
NOTES = (
    *("id", "uuid", "status", "metadata", "annotations", "logprobs", "cache_control", "timestamp", "tool_call_id"),
    *("weight", "loss", "loss_mask", "mask", "train", "reasoning", "reasoning_content", "thinking"),
)


class AnswerText(str):
    """An earlier answer in a template. A placeholder in it is always text."""


class FilledTemplate(str):
    """A prompt from a template. Its `pieces` are the template's own text and the row's values, by turns."""

    pieces: Sequence[str]


@dataclass
class Turn:
    role: str
    parts: list[str | MediaRef]
    extras: dict[str, Any] = field(default_factory=dict)  # such as tool calls, for the template

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def media(self) -> list[MediaRef]:
        return [part for part in self.parts if isinstance(part, MediaRef)]


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    continues: bool = False  # whether the model continues the last turn, which is its own

    @classmethod
    def of(cls, system: str | None, *turns: Turn) -> "Conversation":
        return cls([Turn("system", [system]), *turns] if system else list(turns))

    @property
    def texts(self) -> list[str]:
        return [text for turn in self.turns for text in turn.texts]

    def media(self, modality: str | None = None) -> list[MediaRef]:
        """In the order in which the model meets it."""
        return [ref for turn in self.turns for ref in turn.media if modality in (None, ref.modality)]
