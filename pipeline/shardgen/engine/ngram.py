"""Drafts with no model: what followed the same tokens in the row's own text, or in the job's earlier answers."""

from collections.abc import Iterable
from typing import NamedTuple

from shardgen.engine.drafting import DecodesOf
from shardgen.engine.pacing import AcceptanceRate, StepCost
from shardgen.engine.sequence import Sequence

DEFAULT_TOKENS = 8
OWN_LENGTHS, JOB_LENGTHS = (8, 4, 3, 2, 1), (6, 3)  # of the endings that are looked up
# The current table and the one before it are kept, which take about 50 MB.
MAX_CONTEXTS = 150_000
SEARCHED_TOKENS = 16384
MAX_VOTES = 3


class Guess(NamedTuple):
    token: int
    kind: tuple[int, int]  # the length of the match, and its votes; none from the row's own text
    chance: float  # the probability that it and all guesses before it are accepted


class NgramDrafter:
    """Tokens are held as the characters of a string, which Python searches and hashes quickly."""

    def __init__(self, most: int, cost: StepCost) -> None:
        self._most, self.cost, self._acceptance = most, cost, AcceptanceRate()
        self._texts: dict[Sequence, str] = {}
        self._guesses: dict[Sequence, list[Guess]] = {}
        # By context: the token that most often followed, and its lead.
        self._recent: dict[str, tuple[int, int]] = {}
        self._older: dict[str, tuple[int, int]] = {}

    def propose(self, rows: list[Sequence], decodes_of: DecodesOf) -> list[list[int]]:
        least, known = self.cost.min_chance(len(rows)), self._texts
        self._texts = {row: (text := known.get(row, "")) + _as_text(row.tokens(len(text))) for row in rows}
        self._guesses = {row: self._guess(row, least) for row in rows}
        chances = sorted((guess.chance for guesses in self._guesses.values() for guess in guesses), reverse=True)
        count = self.cost.best_count(len(rows), chances)
        least = chances[count - 1] if count else 2
        return [[guess.token for guess in self._guesses[row] if guess.chance >= least] for row in rows]

    def learn(self, row: Sequence, draft: list[int], new_tokens: list[int]) -> None:
        # Also from the first guess that was not sent, to keep the rates current while nothing is drafted.
        for guess, token in zip(self._guesses.get(row, ()), new_tokens, strict=False):
            self._acceptance.record(guess.kind, guess.token == token)

    def retire(self, row: Sequence) -> None:
        text = _as_text(row.tokens(max(0, len(row.prompt) - JOB_LENGTHS[0])))
        for place in range(min(len(row.prompt), JOB_LENGTHS[0]), len(text)):
            for length in JOB_LENGTHS:
                context, token = text[max(0, place - length) : place], ord(text[place])
                leader, votes = self._after(context) or (token, 0)
                votes = min(MAX_VOTES, votes + 1) if leader == token else votes - 1
                self._recent[context] = (leader, votes) if votes else (token, 1)
            if len(self._recent) >= MAX_CONTEXTS:
                self._older, self._recent = self._recent, {}

    def _guess(self, row: Sequence, least: float) -> list[Guess]:
        text, guesses, chance = self._texts[row][-SEARCHED_TOKENS:], list[Guess](), 1.0
        while len(guesses) < min(self._most, row.max_new_tokens - 1) and chance >= least:
            options = []
            for length in OWN_LENGTHS:
                if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                    options.append((ord(text[start + length]), (length, 0)))
                    break
            for length in JOB_LENGTHS:
                if found := self._after(text[-length:]):
                    options.append((found[0], (length, found[1])))
                    break
            scored = [(self._acceptance.of(kind, kind[0] / (kind[0] + 2)), token, kind) for token, kind in options]
            if not scored:
                break
            best = max(scored)
            chance, text = chance * best[0], text + chr(best[1])
            guesses.append(Guess(best[1], best[2], chance))
        return guesses

    def _after(self, context: str) -> tuple[int, int] | None:
        return self._recent.get(context) or self._older.get(context)


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
