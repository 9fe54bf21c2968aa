"""Keeping a control token that a user has typed, such as `<|im_end|>`, as the text that it is.

A mark goes inside it, so that neither the template, the processor nor the tokenizer knows it. A copy of the tokenizer
drops the marks after it has looked for its control tokens, and so spells what was typed like any other text.
"""

import copy
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, normalizers

from shardgen.types.conversation import AnswerText, Conversation, Turn

MARK = "\ufdd0"  # a code point that Unicode keeps free for programs' own use
# For a tokenizer that cannot drop the marks, or that would then arrive at the token by spelling it. This one stays.
LASTING_MARK = "\u2060"  # a word joiner, which has no width


class ControlTokens:
    def __init__(self, processor: Any, tokenizer: Any, template: str, end_tokens: frozenset[int]) -> None:
        added = tokenizer.added_tokens_decoder
        placeholders = (getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio"))
        special = {token.content for number, token in added.items() if token.special or number in end_tokens}
        special |= {str(token) for token in placeholders if token}
        # Such as <think>. Some vocabularies also add runs of white space and common words, which are just text.
        markup = {token.content for token in added.values() if token.content in template and token.content[0] in "<["}
        self._tokens = special | markup
        self._special, self._all = _any_of(special), _any_of(self._tokens)
        self._processor, self._tokenizer = processor, tokenizer
        self._lock = threading.Lock()
        self._speller: tuple[Any, str] | None = None

    def shield(self, texts: list[str], keep_markup: bool = False) -> list[str]:
        """`texts` are neighbours in the prompt. If they hold no control token, the same list is returned."""
        pattern = self._special if keep_markup else self._all
        spans_texts = len(texts) > 1 and pattern.search("".join(pattern.sub("\0", text).strip() for text in texts))
        if not spans_texts and not any(map(pattern.search, texts)):
            return texts
        if spans_texts:
            pattern = _any_of({token[0] for token in self._tokens}, shortest=1)
        mark = self._spelling()[1]
        # A look-ahead, as one token may begin inside another.
        return [re.sub(f"(?={pattern.pattern})(?s:.)", rf"\g<0>{mark}", text) for text in texts]

    def shielded(self, conversation: Conversation) -> Conversation:
        """With every text in it passed through `shield`."""
        turns = []
        for turn in conversation.turns:
            # Templates look for the thinking in an earlier answer, to leave it out. Ours has none.
            is_given = turn.role == "assistant" and not any(isinstance(text, AnswerText) for text in turn.parts)
            texts = iter(self.shield(turn.texts, is_given))
            parts = [next(texts) if isinstance(part, str) else part for part in turn.parts]
            turns.append(Turn(self._shielded_value(turn.role), parts, self._shielded_value(turn.extras)))
        return Conversation(turns, conversation.continues)

    def _shielded_value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._shielded_value(key): self._shielded_value(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._shielded_value, value))
        return self.shield([value])[0] if isinstance(value, str) else value

    def processor_for(self, text: str) -> Any:
        """The model's own, unless the text has been shielded."""
        return self._speller[0] if self._speller and MARK in text else self._processor

    def _spelling(self) -> tuple[Any, str]:
        """Made on first need, as copying a large vocabulary takes seconds."""
        with self._lock:
            if self._speller is None:
                speller = self._dropping_marks()
                if speller is None or self._processor is self._tokenizer:
                    self._speller = speller or self._processor, MARK if speller else LASTING_MARK
                else:
                    processor = copy.copy(self._processor)
                    processor.tokenizer = speller
                    self._speller = processor, MARK
            return self._speller

    def _dropping_marks(self) -> Any:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return None
        tokenizer = copy.deepcopy(self._tokenizer)
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Replace(MARK, ""), *([backend.normalizer] if backend.normalizer else [])]
        backend.normalizer = normalizers.Sequence(steps)
        control = {n: token for n, token in backend.get_added_tokens_decoder().items() if token.content in self._tokens}
        for token in control.values():
            if token.normalized:  # it would be looked for only after the marks have gone
                flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
                backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])
        marked = [token.content[0] + MARK + token.content[1:] for token in control.values() if len(token.content) > 1]
        spelt = {n for text in marked for n in backend.encode(text, add_special_tokens=False).ids}
        return None if spelt & control.keys() - {tokenizer.unk_token_id} else tokenizer


def _any_of(tokens: Iterable[str], shortest: int = 2) -> re.Pattern[str]:
    """A mark needs two characters to go between."""
    return re.compile("|".join(re.escape(token) for token in tokens if len(token.strip()) >= shortest) or "(?!)")
