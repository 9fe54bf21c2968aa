"""A request as the model gets it, for `shardgen plan` to show."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from shardgen.errors import counted, one_line, shown
from shardgen.prepare.conversation import Conversation
from shardgen.prepare.decoded import content_of
from shardgen.prepare.parts import MediaPart
from shardgen.records import PreparedRequest
from shardgen.signatures import kind_of_base64

LONG_RUN = 4


@dataclass(frozen=True)
class FirstRequest:
    source: str
    row: int
    text: str  # its tokens, decoded. A run of one special token is written as `<image>x64`
    tokens: int
    max_new_tokens: int
    media: list[str]


def describe_request(
    source: str, row: int, prepared: PreparedRequest, conversation: Conversation, tokenizer: Any
) -> FirstRequest:
    special, pieces, plain = set(tokenizer.added_tokens_decoder), [], list[int]()
    for token, run in groupby(prepared.tokens):
        if (count := len(list(run))) >= LONG_RUN and token in special:
            pieces += [tokenizer.decode(plain), f"{tokenizer.decode([token])}x{count}"]
            plain = []
        else:
            plain += [token] * count
    text, media = "".join([*pieces, tokenizer.decode(plain)]), list(map(_describe, conversation.media()))
    return FirstRequest(source, row, text, prepared.length, prepared.max_new_tokens, media)


def _describe(part: MediaPart) -> str:
    content = content_of(part.value) or ""
    if part.is_frames:
        what = f"of {counted(len(part.value), 'frame')}"
    elif isinstance(content, bytes) or content.startswith("data:") or kind_of_base64(content):
        what = f"of {counted(len(content), 'byte')}, in the row"
    else:
        what = shown(content)
    options = [f"{name}={float(value):.10g}" for name, value in vars(part.options).items() if value is not None]
    return one_line(" ".join([part.kind, what, *options]))
