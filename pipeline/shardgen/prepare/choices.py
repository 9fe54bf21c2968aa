"""A choice's tokens, in each of the ways that the model may write it after its prompt."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardgen.errors import BadJobError

Tokens = tuple[int, ...]
# Each of these closes a choice, whatever follows it: "No, it is not" is the choice No.
CLOSERS = (".", "!", ",", ";", "\n", "\n\n", ".\n", ".\n\n", "!\n", "!\n\n", "\u3002", "\uff01", "\uff0c")
FULL_STOPS = ".!\u3002"


class ChoiceTokens(NamedTuple):
    texts: list[str]  # with any space that goes before an answer
    spellings: list[list[Tokens]]  # by choice. The first is as it was given
    closers: list[list[int]]  # by choice: the tokens that end it, beside the end tokens
    prompt: list[int]  # of a trial request


def choice_tokens(
    encode: Callable[[str], list[int]], shield: Callable[[str], str], prompt: str, gap: str, names: Sequence[str]
) -> ChoiceTokens:
    """`prompt` ends as the job's prompts do, and the model writes `gap` before an answer."""
    before = encode(prompt)

    def tokens_of(text: str) -> Tokens:
        # Alone, a text may get a space before it. After the prompt, its start may merge with that one's end.
        whole = encode(prompt + shield(text))
        return tuple(whole[len(before) :] if whole[: len(before)] == before else encode(shield(text)))

    texts, given = [name if name[0].isspace() else gap + name for name in names], dict[Tokens, str]()
    for name, tokens in zip(names, map(tokens_of, texts), strict=True):
        if not tokens:
            raise BadJobError(f"the choice {name!r:.60} has no tokens in this model's vocabulary")
        if tokens in given:
            raise BadJobError(f"the choices {given[tokens]!r:.60} and {name!r:.60} are the same tokens to this model")
        given[tokens] = name
    others = [dict.fromkeys(filter(None, map(tokens_of, _spellings(name, gap)))) for name in names]
    # A spelling that two choices share counts for neither.
    owners = Counter(tokens for own in others for tokens in own)
    spellings = [
        [first, *(tokens for tokens in own if tokens not in given and owners[tokens] == 1)]
        for first, own in zip(given, others, strict=True)
    ]

    def closing(marks: Sequence[str]) -> list[int]:
        word = encode("Yes")
        closed = (encode("Yes" + mark) for mark in marks)
        return sorted({tokens[-1] for tokens in closed if tokens[:-1] == word})

    after_word, after_digit = closing(CLOSERS), closing([mark for mark in CLOSERS if mark not in (".", ",")])
    return ChoiceTokens(texts, spellings, [after_digit if _is_number(name) else after_word for name in names], before)


def _spellings(name: str, gap: str) -> list[str]:
    word = name.strip().rstrip(FULL_STOPS) or name.strip()
    # After a digit, a full stop may be a decimal point. So there it is spelt out, and the answer must then end.
    words = [word, f"{word}."] if _is_number(name) else [word[0].upper() + word[1:], word[0].lower() + word[1:]]
    return [space + one for space in (gap, "", " ") for one in words]


def _is_number(name: str) -> bool:
    return name.strip().rstrip(FULL_STOPS)[-1:].isdigit()
