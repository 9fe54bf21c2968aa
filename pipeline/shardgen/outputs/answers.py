"""A row's answers as the columns of its result, and back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import pyarrow as pa

from shardgen.causes import Cause
from shardgen.migration import ask_values
from shardgen.settings import TableSettings
from shardgen.types.answer import FAILED, WORST_FIRST, Answer, Answers, Sample, Status, verdict_of
from shardgen.types.media import FileRead
from shardgen.types.params import GenerationParams
from shardgen.types.parsed import as_type, parsed_answer, parsed_type
from shardgen.types.parts import Part, has_answers

TOP_LOGPROB = pa.struct({"token": pa.string(), "token_id": pa.int32(), "logprob": pa.float32()})
# Every job has these. With asks they are the first ask's, but the status, cause and error are the worst one's.
USUAL_TYPES = {
    "generated_text": pa.string(),
    "reasoning": pa.string(),
    "status": pa.string(),
    "finish_reason": pa.string(),
    "error": pa.string(),
    "prompt_tokens": pa.int32(),
    "completion_tokens": pa.int32(),
    "token_ids": pa.list_(pa.int32()),
    "cause": pa.string(),
}
# A job has these only if it asks for them, as with `samples`.
OPTIONAL_TYPES = {
    "choice_probs": pa.list_(pa.float64()),
    "choice_mass": pa.float64(),
    "logprob": pa.float64(),
    "tokens": pa.list_(pa.string()),
    "token_logprobs": pa.list_(pa.float32()),
    "top_logprobs": pa.list_(pa.list_(TOP_LOGPROB)),
    "attempts": pa.int32(),
    "earlier_attempts": pa.list_(pa.struct(dict.fromkeys(("text", "status", "error"), pa.string()))),
    "prompt_index": pa.int32(),
}
COLUMN_TYPES = USUAL_TYPES | OPTIONAL_TYPES
ANSWER_COLUMNS = (*COLUMN_TYPES, "samples")
FOR_EACH_ASK = ("generated_text", "status", "finish_reason", "error", "cause", "prompt_tokens", "completion_tokens")
FOR_EACH_SAMPLE = ("text", "status", "finish_reason", "completion_tokens", "logprob")
PARTS = "parts"
# A part has these, and then the job's answer columns. Its `generated_text` is called `text`.
PART_TYPES = {"index": pa.int32(), "page": pa.int32(), "start": pa.float64(), "end": pa.float64()}
# By the option of an OpenAI line: the column that its result needs.
NEEDED_COLUMNS = {"n": "samples", "logprobs": "logprob", "top_logprobs": "top_logprobs"}


class RowResult(NamedTuple):
    """A row's answers as they are stored. A finished row is copied in this form, and so stays exactly as it is."""

    values: Mapping[str, Any]  # by column
    reads: Sequence[FileRead] = ()  # the files that it was made from, if any of it was answered
    spent: tuple[int, int] = (0, 0)  # the prompt and completion tokens that this run gave it

    @classmethod
    def of(
        cls,
        answers: Answers,
        spent: tuple[int, int] = (0, 0),
        sidecars: Sequence[FileRead] = (),
        token_ids: bool = True,
        parts: Sequence[Part] = (),
    ) -> "RowResult":
        """A shard's results may wait in memory for its slowest row, so unwanted token ids are dropped here."""
        values: dict[str, Any] = {}
        for name, answer in answers.items():
            columns = answer_values(answer, token_ids)
            values = values or columns
            if name:
                values = values | {column_of(column, name): value for column, value in columns.items()}
        if "" not in answers:
            values |= verdict_of(answers)._asdict()
        if parts:
            values[PARTS] = [part_values(part, token_ids) for part in parts]
        reads = {read[:2] + read[3:4]: read for answer in answers.values() for read in (*answer.reads, *sidecars)}
        is_answered = any(one.status not in FAILED for answer in answers.values() for one in answer.samples)
        is_answered |= has_answers(parts)
        return cls(values, list(reads.values()) if is_answered else (), spent)

    @property
    def status(self) -> Status:
        return cast(Status, self.values["status"])

    @property
    def cause(self) -> Cause | None:
        return cast("Cause | None", self.values["cause"])

    @property
    def is_lost(self) -> bool:
        """Whether it has failed, and has no part with an answer either."""
        return self.status in FAILED and all(part["text"] is None for part in self.values.get(PARTS) or ())

    @property
    def parts(self) -> dict[Part, "RowResult"]:
        """Each as if it were a row. One that has not been asked about has no status."""
        return {
            Part(*(one[name] for name in PART_TYPES)): RowResult({**one, "generated_text": one.get("text")}, self.reads)
            for one in self.values.get(PARTS) or ()
        }

    def answers(self, names: Sequence[str]) -> Answers:
        """`names` are those of the job's asks."""
        answers = {}
        for name in names:
            columns = {column: column_of(column, name) for column in ANSWER_COLUMNS}
            values = {} if columns["error"] in self.values else ask_values(self.values, name, name == names[0])
            values |= {column: self.values[stored] for column, stored in columns.items() if stored in self.values}
            answers[name] = _answer_from(values)._replace(reads=self.reads)
        return answers


def part_values(part: Part, token_ids: bool) -> dict[str, Any]:
    values = dict(RowResult.of(part.answers, token_ids=token_ids).values) if part.answers else {}
    return {name: getattr(part, name) for name in PART_TYPES} | {"text": values.pop("generated_text", None)} | values


def column_of(column: str, ask: str) -> str:
    """The name that a column has for one ask."""
    return f"{column.removesuffix('_text')}_{ask}" if ask else column


def answer_values(answer: Answer, token_ids: bool = True) -> dict[str, Any]:
    """Those of a sample are the first sample's, but the status, cause and error are the worst one's."""
    samples = [(sample if token_ids else sample._replace(token_ids=None))._asdict() for sample in answer.samples]
    values = samples[0] | answer.verdict._asdict()
    values["generated_text"], values["samples"] = values.pop("text"), samples if len(samples) > 1 else None
    values.update(prompt_tokens=answer.prompt_tokens, choice_probs=answer.choice_probs, choice_mass=answer.choice_mass)
    earlier = [{"text": one.text, "status": one.status, "error": one.error} for one in answer.earlier_attempts]
    values.update(attempts=answer.attempts, earlier_attempts=earlier or None, prompt_index=answer.prompt_index)
    return values


def answer_fields(
    settings: TableSettings, line_options: Collection[str] = (), has_parts: bool = False
) -> list[pa.Field]:
    """`line_options` are the names of those that the input's OpenAI lines use."""
    by_ask = settings.params_by_ask
    fields = list(pa.schema(USUAL_TYPES)) + _optional_fields(next(iter(by_ask.values())), settings, line_options)
    for name in filter(None, by_ask):
        usual = [pa.field(column, USUAL_TYPES[column]) for column in (*FOR_EACH_ASK, *_extras(by_ask[name], settings))]
        fields += [one.with_name(column_of(one.name, name)) for one in usual + _optional_fields(by_ask[name], settings)]
    if has_parts:
        fields.append(
            pa.field(PARTS, pa.list_(pa.struct([*PART_TYPES.items(), fields[0].with_name("text"), *fields[1:]])))
        )
    return fields


def result_columns(results: Sequence[RowResult], fields: Sequence[pa.Field]) -> dict[str, pa.Array]:
    return {field.name: pa.array(_column(results, field), field.type) for field in fields}


def _column(results: Sequence[RowResult], field: pa.Field) -> list[Any]:
    if field.name == PARTS:
        parsed = [one for one in field.type.value_type if one.name.partition("_")[0] == "parsed"]
        return [
            [{**part.values, **{one.name: _column([part], one)[0] for one in parsed}} for part in parts.values()]
            if (parts := result.parts)
            else None
            for result in results
        ]
    column, _, ask = field.name.partition("_")
    if column != "parsed":
        return [result.values.get(field.name) for result in results]
    text, status = column_of("generated_text", ask), column_of("status", ask)
    texts = (result.values[text] if result.values.get(status) == "ok" else None for result in results)
    return [as_type(parsed_answer(text), field.type) for text in texts]


def _answer_from(values: Mapping[str, Any]) -> Answer:
    stored = values.get("samples") or [{**values, "text": values["generated_text"]}]
    samples = [Sample(**{name: one[name] for name in Sample._fields if one.get(name) is not None}) for one in stored]
    if len(samples) > 1:  # only the worst one's error is stored
        number = min(range(len(samples)), key=lambda number: WORST_FIRST.index(samples[number].status))
        error = values["error"] and values["error"].removeprefix(f"sample {number}: ")
        samples[number] = samples[number]._replace(cause=values["cause"], error=error)
    others = {name: values[name] for name in Answer._fields[1:] if values.get(name) is not None}
    others["earlier_attempts"] = [Sample(**one) for one in others.get("earlier_attempts", ())]
    return Answer(samples, **others)


def _extras(params: GenerationParams, settings: TableSettings) -> list[str]:
    """The usual columns that each ask and each sample gets only if they would hold something."""
    return [name for name, is_used in (("reasoning", params.thinking), ("token_ids", settings.token_ids)) if is_used]


def _optional_fields(
    params: GenerationParams, settings: TableSettings, options: Collection[str] = ()
) -> list[pa.Field]:
    lists = []
    if params.top_logprobs or "top_logprobs" in options:
        lists = ["tokens", "token_logprobs", "top_logprobs"]
    elif params.logprobs or "logprobs" in options:
        lists = ["tokens", "token_logprobs"]
    names = (["choice_probs", "choice_mass"] if params.choice else []) + (["logprob", *lists] if lists else [])
    if params.may_redraw or any("redo" in ask for ask in settings.ask.values()):
        names += ["attempts", "earlier_attempts"]
    if settings.prompt_pool:
        names.append("prompt_index")
    fields = [pa.field(name, COLUMN_TYPES[name]) for name in names]
    if params.json_schema is not None:
        fields.append(pa.field("parsed", parsed_type(params.json_schema)))
    if params.n > 1 or "n" in options:
        types = COLUMN_TYPES | {"text": pa.string()}
        members = {name: types[name] for name in (*FOR_EACH_SAMPLE, *_extras(params, settings), *lists)}
        fields.append(pa.field("samples", pa.list_(pa.struct(members))))
    return fields
