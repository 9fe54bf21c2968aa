"""What the names in a step's template and expressions stand for, in one row."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardgen.errors import InvalidRowError
from shardgen.inputs.content import as_text
from shardgen.inputs.expressions import Expression
from shardgen.inputs.rows import Row
from shardgen.inputs.steps import MEDIA, MEDIA_ATTRIBUTES, PART, PART_ATTRIBUTES, Reference, Step
from shardgen.inputs.template import as_meant, as_slot
from shardgen.types.answer import Answer, Answers, Sample
from shardgen.types.conversation import AnswerText
from shardgen.types.media import MediaSize
from shardgen.types.parsed import parsed_answer


class UnmeasuredError(Exception):
    """An expression has come to `media`, whose headers have not been read yet."""


class _Size:
    attributes = MEDIA_ATTRIBUTES  # that the sandbox lets through

    def __init__(self, size: MediaSize) -> None:
        self.width, self.height, self.duration = size


class RowMediaSizes:
    """`media` in an expression: a list, which also stands for its only item."""

    attributes = MEDIA_ATTRIBUTES

    def __init__(self, count: int) -> None:
        self._count = count
        self.sizes: Sequence[MediaSize] | None = None if count else ()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> _Size:
        if self.sizes is None:
            raise UnmeasuredError
        return _Size(self.sizes[index])

    def __getattr__(self, name: str) -> Any:
        if name not in self.attributes:
            raise AttributeError(name)
        if self._count != 1:
            example = f"media|map(attribute='{name}')|min" if self._count else "not media or ..."
            raise ValueError(f"the row has {self._count} pictures and clips; write something like `{example}`")
        return getattr(self[0], name)


def expression_values(
    expression: Expression, row: Row, references: Mapping[str, Reference], answers: Answers, media: RowMediaSizes
) -> dict[str, Any]:
    values: dict[str, Any] = {MEDIA: media}
    for name in expression.names:
        if name in references:
            values[name] = answer_part(answers[references[name].ask], references[name])
        elif name == PART and name not in row.values:
            values[name] = dict.fromkeys(PART_ATTRIBUTES) | dict(row.part)
        elif name != MEDIA:
            value = as_meant(row.values[name], row.schema, name)
            values[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return values


def filled_template(step: Step, row: Row, index: int, answers: Answers | None) -> str | None:
    """None if the step asks the row's own prompt. Without `answers`, each is shown by its name."""
    if not step.templates:
        return None
    template, values = (
        step.templates[index],
        {f"{PART}.{name}": value for name, value in row.part.items()} | dict(row.values),
    )
    for slot in step.references.keys() & template.columns:
        reference = step.references[slot]
        part = f"{{{slot}}}" if answers is None else answer_part(answers[reference.ask], reference)
        values[slot] = AnswerText(as_slot(part))
    try:
        return as_text(template.fill(values, row.schema), "prompt")
    except UnicodeError:
        raise InvalidRowError("bad_value", "a value for the template is not valid UTF-8") from None


def answer_part(answer: Answer, reference: Reference) -> Any:
    """Of its first sample. An answer that is not ok has only a status."""
    status, sample = answer.verdict.status, answer.samples[0]
    if reference.column == "status" or status != "ok":
        return status if reference.column == "status" else None
    if reference.column != "parsed":
        name = "text" if reference.column == "generated" else reference.column
        return getattr(sample if name in Sample._fields else answer, name)
    value = parsed_answer(sample.text)
    for key in reference.keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
