"""The program of a row with a document, a film or a recording: split it, run the steps on each part, and join."""

from collections import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from shardgen.errors import InvalidRowError
from shardgen.inputs.content import Content
from shardgen.inputs.rows import Row
from shardgen.media.modalities import is_tiff
from shardgen.programs.driver import Fork, Joined, Steps
from shardgen.programs.steps import StepProgram, after_retrying
from shardgen.settings import GeneratorSettings
from shardgen.types.answer import Answer, Answers, Failure
from shardgen.types.conversation import AnswerText
from shardgen.types.media import MediaRef
from shardgen.types.parts import Part, Split, SplitRequest, fewest_reads, joined, part_key
from shardgen.types.request import GenerationRequest

NO_COLUMN = "the row has several parts, and this job's results have no column for them; start a job with {} for it"


@dataclass(frozen=True)
class PartsProgram:
    """Any other row goes straight to `steps`."""

    steps: StepProgram
    settings: GeneratorSettings
    has_column: bool = True  # whether the results have room for parts
    # These get a row's key: with its parts when it has been split, and with each part that this run has answered.
    on_split: Callable[[int, Sequence[Part], Split], None] = lambda key, parts, split: None
    on_part: Callable[[int, Part], None] = lambda key, part: None
    most_parts: int | None = None  # of a row, for a plan's sample

    def __call__(self, row: Row) -> Steps:
        try:
            ref = self._to_split(row.media)
        except InvalidRowError as error:
            ref, row = None, replace(row, content=Failure.of(error))
        return self._in_parts(row, ref) if ref or row.parts else self.steps(row)

    def _to_split(self, media: Sequence[MediaRef]) -> MediaRef | None:
        """Several sounds or TIFFs are given whole, and are refused later if one would not fit."""
        split, sound = bool(self.settings.split), self.settings.sound
        kinds = {"document": True, "video": split or sound, "audio": split}
        if len(found := [ref for ref in media if kinds.get(ref.modality)]) > 1:
            problem = f"the row has {len(found)} documents, clips or sounds to split, and may have only one"
            raise InvalidRowError("media_unsupported", problem)
        found = found or [ref for ref in media if ref.modality == "audio" or _is_tiff(ref)]
        return found[0] if len(found) == 1 else None

    def _in_parts(self, row: Row, ref: MediaRef | None) -> Steps:
        split: Split | Failure | None = self.steps.refusal(row)
        if not split and ref:
            split = yield SplitRequest(row.key, ref, self.steps.graph.of_part, row.parts)
        if isinstance(split, Split) and ref and not self.has_column and len(split.parts) > 1:
            split = Failure(
                "media_unsupported",
                NO_COLUMN.format("--where 'part.index is defined'" if ref.modality == "audio" else "--pages 1-"),
            )
        if not isinstance(split, Split):
            failure = split or Failure("bad_value", "the row no longer has the media that its parts were made from")
            if not row.parts:
                return (yield from self.steps(replace(row, content=failure)))
            # The parts that have been answered stay.
            parts = [replace(part, answers=part.answers or self._failed(failure)) for part in row.parts]
            yield []
            return Joined(joined(parts), parts)

        row.content = cast(Content, row.content).with_media(cast(MediaRef, ref), split.whole)
        if not split.parts:
            return (yield from self.steps(row))
        earlier = {part: part for part in row.parts}
        by_index = {part.index: earlier.get(part, part) for part in split.parts}
        self.on_split(row.key, list(by_index.values()), split)
        for group in _groups(self._sampled([part for part in by_index.values() if not part.is_final]), row):
            yield Fork((part_key(row.key, part.index), self._part(row, split, part, by_index)) for part in group)
        yield []
        answers = joined(parts := [part for part in by_index.values() if part.answers])
        reads = fewest_reads([*split.reads, *next(iter(answers.values())).reads])
        return Joined({name: answer._replace(reads=reads) for name, answer in answers.items()}, parts)

    def _part(
        self, row: Row, split: Split, part: Part, by_index: dict[int, Part]
    ) -> abc.Generator[list[GenerationRequest], list[Answer], None]:
        media = crash if isinstance(crash := row.suspects.get(part.index), Failure) else split.parts[part]
        content = media if isinstance(media, Failure) else cast(Content, row.content).with_media(split.whole, media)
        values = {"index": part.index, "page": part.page, "start": part.start, "end": part.end}
        values_with_text = values | {"text": AnswerText(split.texts.get(part, ""))}
        id = f"{row.key if row.id is None else row.id} part {part.index}"
        earlier = part.answers or ({} if self.has_column else row.earlier)  # there, a row's one part is the row
        answers = yield from self.steps(replace(row, content=content, id=id, earlier=earlier, part=values_with_text))
        if isinstance(media, MediaRef) and media.modality == "audio":  # music or noise has no words to write down
            answers = {name: _skipped_if_empty(answer) for name, answer in answers.items()}
        answers = after_retrying(self.steps.graph, part.answers, answers) if part.answers else answers
        by_index[part.index] = part = replace(part, answers=answers)
        self.on_part(row.key, part)

    def _sampled(self, parts: list[Part]) -> list[Part]:
        count = min(len(parts), self.most_parts or len(parts))
        return [parts[number * len(parts) // count] for number in range(count)]

    def _failed(self, failure: Failure) -> Answers:
        return dict.fromkeys(self.steps.graph.steps, Answer.failed(failure))


def _skipped_if_empty(answer: Answer) -> Answer:
    if any(sample.cause != "empty_answer" for sample in answer.samples):
        return answer
    return answer._replace(
        samples=[one._replace(status="skipped", cause="blank", error=None) for one in answer.samples]
    )


def _is_tiff(ref: MediaRef) -> bool:
    return ref.modality == "image" and is_tiff(ref.content)


def _groups(parts: Sequence[Part], row: Row) -> Iterator[Sequence[Part]]:
    """Usually all together. Parts that were in flight during a crash go first, and apart."""
    sizes = {index: size for index, size in row.suspects.items() if isinstance(size, int)}
    for size in sorted(set(sizes.values())):
        own = [part for part in parts if sizes.get(part.index) == size]
        yield from (own[start : start + size] for start in range(0, len(own), size))
    yield [part for part in parts if part.index not in sizes]
