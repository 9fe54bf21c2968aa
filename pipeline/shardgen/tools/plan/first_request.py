"""A request as the model gets it, for `shardgen plan` to show."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from shardgen.errors import counted, one_line, shown
from shardgen.fetch.links import Body
from shardgen.types.media import MediaRef
from shardgen.types.prepared import PreparedRequest
from shardgen.types.request import GenerationRequest

LONG_RUN = 4


@dataclass(frozen=True)
class FirstRequest:
    source: str
    row: int
    text: str  # its tokens, decoded. A run of one special token is written as `<image>x64`
    tokens: int
    max_new_tokens: int
    media: list[str]
    ask: str


def describe_request(
    source: str, row: int, request: GenerationRequest, prepared: PreparedRequest, tokenizer: Any
) -> FirstRequest:
    special, pieces, plain = set(tokenizer.added_tokens_decoder), [], list[int]()
    for token, run in groupby(prepared.tokens):
        if (count := len(list(run))) >= LONG_RUN and token in special:
            pieces += [tokenizer.decode(plain), f"{tokenizer.decode([token])}x{count}"]
            plain = []
        else:
            plain += [token] * count
    text, media = "".join([*pieces, tokenizer.decode(plain)]), list(map(_describe, request.conversation.media()))
    return FirstRequest(source, row, text, prepared.length, prepared.max_new_tokens, media, request.ask)


def _describe(ref: MediaRef) -> str:
    if ref.frames:
        what = f"of {counted(len(ref.frames), 'frame')}"
    elif isinstance(ref.data, Body):
        what = shown(ref.path or "in the row")
    else:
        what = shown(ref.file_path) if ref.file_path else f"of {counted(len(ref.data), 'byte')}, in the row"
    what += f" page={ref.page}" if ref.page else ""
    options = [f"{name}={float(value):.10g}" for name, value in vars(ref.options).items() if value is not None]
    return one_line(" ".join([ref.modality, what, *options]))
