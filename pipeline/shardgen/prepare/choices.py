"""A choice's tokens, as the model would write them after its prompt."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardgen.errors import BadJobError


class ChoiceTokens(NamedTuple):
    texts: list[str]  # with any space that goes before an answer
    tokens: list[list[int]]
    prompt: list[int]  # of a trial request


def choice_tokens(
    encode: Callable[[str], list[int]], prompt: str, texts: Sequence[str], names: Sequence[str]
) -> list[list[int]]:
    """`prompt` ends as the job's prompts do. `texts` follow it, and `names` are the choices as they were given."""
    before, found = encode(prompt), dict[tuple[int, ...], str]()
    for name, text in zip(names, texts, strict=True):
        # Alone, a text may get a space before it. After the prompt, its start may merge with that one's end.
        whole = encode(prompt + text)
        tokens = tuple(whole[len(before) :] if whole[: len(before)] == before else encode(text))
        if not tokens:
            raise BadJobError(f"the choice {name!r:.60} has no tokens in this model's vocabulary")
        if tokens in found:
            raise BadJobError(f"the choices {found[tokens]!r:.60} and {name!r:.60} are the same tokens to this model")
        found[tokens] = name
    return list(map(list, found))
