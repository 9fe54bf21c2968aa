"""From a row's content and the settings of one request to the conversation that the model gets."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.inputs.content import Content, parse_content
from shardgen.media.modalities import MODEL_MODALITIES
from shardgen.types.conversation import AnswerText, Conversation, FilledTemplate, Turn
from shardgen.types.media import MediaRef
from shardgen.types.params import RequestParams

LAST_ROLES = ("user", "assistant", "system", "tool", "function", "ipython")
PLACEHOLDER = re.compile(f"<({'|'.join(MODEL_MODALITIES)})>")  # as in LLaVA's and ShareGPT's data


def build_conversation(
    content: Content, params: RequestParams, prompt: str | None = None, takes_media: bool = True
) -> Conversation:
    """A `prompt` takes the place of the row's own text, and keeps its media. Raises InvalidRowError."""
    turns = _turns(content, prompt, params.prompt)
    first_user = next((turn for turn in turns if turn.role == "user"), None)
    if first_user is None or (turns[-1].role == "assistant") != params.continue_final_message:
        problem = "messages must have a user turn, and end with the assistant's only under continue_final_message"
        raise InvalidRowError("bad_messages", problem)
    if turns[-1].role not in LAST_ROLES:  # it may be a reference answer
        problem = f"the last of the messages has the role {turns[-1].role:.40}; call it user or assistant"
        raise InvalidRowError("bad_messages", problem)

    loose, always = list(content.loose), bool(params.media_placeholders)
    if not params.raw and (always or (params.media_placeholders is None and takes_media)):
        _fill_placeholders([turn for turn in turns if turn.role != "assistant"], loose, always)
    first_user.parts[:0] = loose
    for turn in turns if any(ref.with_sound for ref in content.media) else ():
        turn.parts = [one for part in turn.parts for one in _with_its_sound(part)]
    if all(isinstance(part, str) and not part.strip() for part in turns[-1].parts):
        raise InvalidRowError("missing_value", "the last of the messages is blank")

    system, examples = content.system.strip(), example_turns(params) if params.examples else []
    if examples and examples[0].role == "system":
        if system or turns[0].role == "system":
            raise InvalidRowError("bad_messages", "the row has a system text, and the examples start with another")
        return Conversation([*examples, *turns], params.continue_final_message)
    if turns[0].role != "system" and (system or params.system):
        turns.insert(0, Turn("system", [content.system if system else params.system or ""]))
    elif system and system != "".join(turns[0].texts).strip():
        raise InvalidRowError("bad_messages", "the row has a system text, and its messages start with another")
    if params.raw and (len(turns) > 1 or (content.turns and prompt is None)):
        problem = "messages and system texts need the chat template, which --raw and /v1/completions lack"
        raise InvalidRowError("bad_messages", problem)
    start = int(turns[0].role == "system")
    if examples and params.raw:
        raise InvalidRowError("bad_messages", "examples need the chat template, which /v1/completions lacks")
    return Conversation([*turns[:start], *examples, *turns[start:]], params.continue_final_message)


@lru_cache(64)
def example_turns(params: RequestParams) -> Sequence[Turn]:
    """Raises BadJobError."""
    try:
        turns = parse_content({"messages": params.examples}).turns
    except InvalidRowError as error:
        raise BadJobError(f"examples (--examples) cannot be read: {error}") from None
    if turns[-1].role != "assistant" or not any(turn.role == "user" for turn in turns):
        raise BadJobError("examples (--examples) must have a user's turn, and end with the assistant's answer")
    if turns[0].role == "system" and params.system:
        raise BadJobError("the examples start with a system text, and system (--system) gives another; leave one out")
    return turns


def _turns(content: Content, prompt: str | None, default: str | None) -> list[Turn]:
    """Copies, which the caller may change."""
    if prompt is not None:
        return [
            Turn("user", [*(ref for turn in content.turns for ref in turn.media), prompt if prompt.strip() else ""])
        ]
    text = content.prompt.strip()
    if content.turns:
        if text and not any(text in "".join(turn.texts) for turn in content.turns):
            raise InvalidRowError("bad_messages", "the row has both messages and another prompt; give only one")
        return [Turn(turn.role, list(turn.parts), turn.extras) for turn in content.turns]
    if not (text or default):
        if content.loose and all(ref.modality == "audio" for ref in content.loose):  # as a transcriber takes it
            return [Turn("user", [])]
        raise InvalidRowError("missing_value", "the prompt is blank or missing; fill it in, or set --prompt")
    return [Turn("user", [content.prompt if text else default or ""])]


def _with_its_sound(part: str | MediaRef) -> list[str | MediaRef]:
    return [part, part._replace(modality="audio")] if isinstance(part, MediaRef) and part.with_sound else [part]


def _fill_placeholders(turns: list[Turn], loose: list[MediaRef], always: bool) -> None:
    """Moves media from `loose` to its placeholders. Unless `always`, one for a modality that the row lacks is text."""
    pieces = {id(text): _split(text, always) for turn in turns for text in turn.texts if "<" in text}
    if not (found := [kind for turn in turns for text in turn.texts for kind in pieces.get(id(text), [])[1::2]]):
        return
    given = Counter(ref.modality for ref in loose)
    if set(found) == {"image"} and set(given) == {"video"}:  # as in LLaVA-Video's data
        found = ["video"] * len(found)
        for split in pieces.values():
            split[1::2] = ["video"] * (len(split) // 2)
    in_parts = {ref.modality for turn in turns for ref in turn.media}
    # Data sets put a placeholder at either end of a text, so there it stands for media that is missing.
    at_ends = {split[at] for split in pieces.values() for at, end in ((1, 0), (-2, -1)) if split[1:] and not split[end]}
    missing = set(found) - in_parts if always else set() if in_parts or loose else at_ends - {"audio"}
    kinds = [kind for kind in MODEL_MODALITIES if kind in found and (given[kind] or kind in missing)]
    for kind in kinds:
        if found.count(kind) != given[kind]:
            problem = f"the row's text has {found.count(kind)} <{kind}>, and its {kind}s are {given[kind]}"
            raise InvalidRowError("bad_messages", f"{problem}; --no-media-placeholders keeps such marks as text")
    if kinds:
        media = {kind: iter([ref for ref in loose if ref.modality == kind]) for kind in kinds}
        for turn in turns:
            turn.parts = [one for part in turn.parts for one in _filled(pieces.get(id(part), [part]), media)]
        loose[:] = [ref for ref in loose if ref.modality not in kinds]


def _split(text: str, always: bool) -> list[str]:
    """Returns texts and the modalities of the placeholders between them, by turns. A template's values are text."""
    if not isinstance(text, FilledTemplate):
        return PLACEHOLDER.split(text)
    split = [""]
    for index, piece in enumerate(text.pieces):
        is_text = index % 2 and (not always or isinstance(piece, AnswerText))
        first, *rest = [piece] if is_text else PLACEHOLDER.split(piece)
        split[-1:] = [split[-1] + first, *rest]
    return split


def _filled(pieces: Sequence[Any], media: Mapping[str, Iterator[MediaRef]]) -> list[str | MediaRef]:
    parts = [pieces[0]]
    for kind, text in zip(pieces[1::2], pieces[2::2], strict=True):
        parts[-1:] = [parts[-1], next(media[kind]), text] if kind in media else [f"{parts[-1]}<{kind}>{text}"]
    return [part for part in parts if part]
