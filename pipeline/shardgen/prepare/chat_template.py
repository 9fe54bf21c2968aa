"""Rendering a conversation with the model's chat template, which gets each role's content in a form that it takes."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardgen.errors import InvalidRowError
from shardgen.media.modalities import MODEL_MODALITIES
from shardgen.types.conversation import NOTES, Conversation, Turn

TRIAL_TEXT = "Trial7391"
# For each role, a shortest conversation that has it. The user's form must be known first.
TRIALS = {
    "user": ["user"],
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
    "tool": ["user", "assistant", "tool"],
}


class ChatTemplate:
    """Some templates want a list of parts, and some a string. Given the other, they fail or print it as Python does."""

    def __init__(self, processor: Any, owner: Any) -> None:
        """`owner` is the processor or its tokenizer, whichever has the template."""
        self._owner, names = owner, (*MODEL_MODALITIES, "vision_start", "vision_end")
        self._tokens = {name: str(getattr(processor, f"{name}_token", None) or "") for name in names}
        self._takes_parts: dict[str, bool] = {}
        for role in TRIALS:
            usual = self._takes_parts.get("user", hasattr(processor, "tokenizer"))
            self._takes_parts[role] = next((form for form in (usual, not usual) if self._works(role, form)), usual)
        self.has_user_text = self._works("user", self._takes_parts["user"])

    def render(self, conversation: Conversation, options: Mapping[str, Any]) -> str:
        def rendered(with_placeholders: bool) -> str:
            messages = [self._message(turn, with_placeholders) for turn in conversation.turns]
            end = {"continue_final_message": True} if conversation.continues else {"add_generation_prompt": True}
            return str(self._owner.apply_chat_template(messages, tokenize=False, **end, **options))

        if all(self._has_parts(turn) or turn.parts == turn.texts for turn in conversation.turns):
            return rendered(False)
        # JoyCaption's template writes the picture's token itself.
        counts = {self._tokens[kind]: n for kind in MODEL_MODALITIES if (n := len(conversation.media(kind)))}
        for text in map(rendered, (False, True)):
            if all(token and text.count(token) == count for token, count in counts.items()):
                return text
        media = (f"{n} {one.plural}" for kind, one in MODEL_MODALITIES.items() if (n := len(conversation.media(kind))))
        problem = f"the model's chat template has no place for the row's {' and '.join(media)}"
        raise InvalidRowError("media_unsupported", problem)

    def _works(self, role: str, as_parts: bool) -> bool:
        self._takes_parts[role] = as_parts
        turns = [Turn(one, [TRIAL_TEXT if one == role else "Yes"]) for one in TRIALS[role]]
        with suppress(Exception):
            text = self.render(Conversation(turns), {})
            return TRIAL_TEXT in text and f"'{TRIAL_TEXT}'" not in text and f'"text": "{TRIAL_TEXT}"' not in text
        return False

    def _has_parts(self, turn: Turn) -> bool:
        return self._takes_parts.get(turn.role, self._takes_parts["user"])

    def _message(self, turn: Turn, with_placeholders: bool) -> dict[str, Any]:
        content: Any
        if self._has_parts(turn):
            content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": x.modality} for x in turn.parts]
        else:
            start, end = self._tokens["vision_start"], self._tokens["vision_end"]
            parts = turn.parts if with_placeholders else turn.texts
            content = "".join(x if isinstance(x, str) else f"{start}{self._tokens[x.modality]}{end}\n" for x in parts)
        return {**turn.extras, "role": turn.role, "content": content}


def require_rendered(
    conversation: Conversation, text: str, render: Callable[[Conversation], str], template: str
) -> None:
    """Raises if the template has dropped a part from the text. To rewrite one, as by quoting, is its right."""
    for index, turn in enumerate(conversation.turns):
        for subject, changed in _suspects(turn, text, template):
            turns = [*conversation.turns[:index], changed or turn, *conversation.turns[index + 1 :]]
            if changed is None or TRIAL_TEXT.lower() not in render(replace(conversation, turns=turns)).lower():
                raise InvalidRowError("bad_messages", f"the model's chat template leaves out {subject}")


def _suspects(turn: Turn, rendered: str, template: str) -> Iterator[tuple[str, Turn | None]]:
    """What is not in the prompt as it was written, each with the turn that has a trial text in its place."""
    if any(text.strip() not in rendered for text in turn.texts):
        parts = [TRIAL_TEXT if isinstance(part, str) else part for part in turn.parts]
        yield f"the text of a {turn.role:.40} message", replace(turn, parts=parts)
    for key, value in turn.extras.items():
        subject = f"the {key!s:.40} of a {turn.role:.40} message; --ignore-option {key!s:.40} allows that"
        if key in NOTES or (key, turn.role) == ("name", "tool"):
            continue
        if isinstance(value, str):
            yield subject, replace(turn, extras=turn.extras | {key: TRIAL_TEXT})
        elif not re.search(rf"""[.'"]{re.escape(str(key))}\b""", template):
            yield subject, None
