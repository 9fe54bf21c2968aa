"""The parts of a row: a document's pages, or the stretches of a clip or a recording."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardgen.types.answer import DONE, WORST_FIRST, Answer, Answers, Failure, Sample
from shardgen.types.media import FileRead, MediaRef

MAX_PARTS = 20_000  # of a row
BETWEEN_TEXTS = "\n\n"
# A part's key is its row's, with its index plus one in the bits above these.
ROW_KEY_BITS = 63


@dataclass(frozen=True)
class Part:
    index: int  # from 0. A page keeps its place in the document, whichever pages are asked about
    page: int | None = None  # from 1
    start: float | None = None  # seconds, on a player's clock
    end: float | None = None
    answers: Answers = field(default_factory=dict, compare=False)  # empty until it has been asked about
    is_final: bool = field(default=False, compare=False)  # otherwise this run asks again for those that are not ok

    @property
    def name(self) -> str:
        return f"page {self.page}" if self.page else f"{self.start:.6g} to {self.end:.6g} s"


class SplitRequest(NamedTuple):
    key: int  # of the row
    ref: MediaRef
    named: Collection[str] = ()  # the attributes of a part that the job uses
    stored: Sequence[Part] = ()  # as an earlier run has split it

    @property
    def media(self) -> list[MediaRef]:
        return [self.ref]


class Split(NamedTuple):
    """A row's media in parts. A TIFF of one page has none, unless the job speaks of pages."""

    whole: MediaRef  # the same media, in a form that each part can open without another download
    parts: Mapping[Part, MediaRef | Failure]  # each with what the model gets, or why it is not asked
    reads: Sequence[FileRead] = ()
    texts: Mapping[Part, str] = {}


def part_key(row_key: int, index: int) -> int:
    return (index + 1) << ROW_KEY_BITS | row_key


def row_key_of(key: int) -> int:
    """Of a row's key or a part's."""
    return key & ((1 << ROW_KEY_BITS) - 1)


def has_answers(parts: Iterable[Part]) -> bool:
    """Whether the model has answered for any. Their row has the worst one's status all the same."""
    return any(answer.samples[0].text is not None for part in parts for answer in part.answers.values())


def joined(parts: Sequence[Part]) -> Answers:
    """The row's answers. Each has its parts' texts, and the status of the worst."""
    reads = fewest_reads([read for part in parts for answer in part.answers.values() for read in answer.reads])
    return {name: _joined(parts, name)._replace(reads=reads) for name in parts[0].answers}


def fewest_reads(reads: Sequence[FileRead]) -> list[FileRead]:
    """The digest of a whole file makes those of its pieces needless."""
    whole = {(read.path, read.stamp): read for read in reads if not read.blocks}
    kept = (whole.get((read.path, read.stamp), read) for read in reads)
    return list({(read.path, read.digest): read for read in kept}.values())


def _joined(parts: Sequence[Part], ask: str) -> Answer:
    answers = [part.answers[ask] for part in parts]
    if len(answers) == 1:
        return answers[0]
    verdicts, firsts = [answer.verdict for answer in answers], [answer.samples[0] for answer in answers]
    worst = min(range(len(parts)), key=lambda index: WORST_FIRST.index(verdicts[index].status))
    status, cause, error = verdicts[worst]
    if status not in DONE:
        others = sum(verdict.status == status for verdict in verdicts) - 1
        error = f"{parts[worst].name}{f' (and {others:,} more)' if others else ''}: {error or status}"
    texts = [sample.text for sample in firsts if sample.text is not None]
    logprobs = [sample.logprob for sample in firsts if sample.logprob is not None]
    sample = Sample(
        *(status, cause, error),
        text=BETWEEN_TEXTS.join(filter(None, texts)) if texts else None,
        finish_reason=firsts[worst].finish_reason,
        completion_tokens=sum(sample.completion_tokens for sample in firsts),
        logprob=sum(logprobs) if logprobs else None,
    )
    return Answer([sample], sum(one.prompt_tokens for one in answers), attempts=max(one.attempts for one in answers))
