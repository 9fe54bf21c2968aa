"""A row with several named answers, as `--ask` gives it, and what a retry keeps of a row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardgen.records import FAILED, SAMPLE_FIELDS, WORST_FIRST, RowResult


def answer_columns(name: str) -> tuple[str, str]:
    return f"generated_{name}", f"status_{name}"


def names_in(columns: Sequence[str]) -> list[str]:
    """The answers' names in a job's result columns."""
    return [column.removeprefix("status_") for column in columns if column.startswith("status_")]


def combined(answers: Mapping[str, RowResult]) -> RowResult:
    """The first answer, with the status of the worst."""
    name, worst = min(answers.items(), key=lambda pair: WORST_FIRST.index(pair[1].status))
    error = None if worst.status == "ok" else f"{name}: {worst.error or worst.status}"
    prompts, completions = zip(*(answer.tokens_spent for answer in answers.values()), strict=True)
    first = next(iter(answers.values()))
    return replace(
        first,
        status=worst.status,
        cause=worst.cause,
        error=error,
        answers=answers,
        reads=next((answer.reads for answer in answers.values() if answer.reads), ()),
        spent=(sum(prompts), sum(completions)),
    )


def updated(names: Sequence[str], old: RowResult | None, new: RowResult) -> RowResult:
    """A row's result after a run, which may have been a retry of some of its answers."""
    if not names:
        return _better(old, new)
    earlier = old.answers if old else {}
    # A row that failed as a whole has no answers of its own. A retry has none for those that were ok.
    answers = {name: _better(earlier.get(name), new.answers.get(name, new)) for name in names}
    if not new.answers and all(answer is new for answer in answers.values()):
        return replace(new, answers=answers)
    return replace(combined(answers), spent=new.tokens_spent, reads=new.reads or (old.reads if old else ()))


def _better(old: RowResult | None, new: RowResult) -> RowResult:
    if not (old and old.samples) or old.status == "ok":
        return old if old and _stays(old.status, new.status) else new
    if not new.samples:
        return old if any(_stays(sample["status"], new.status) for sample in old.samples) else new
    pairs = zip(old.samples, new.samples, strict=True)
    samples = [before if _stays(before["status"], now["status"]) else now for before, now in pairs]
    status = min((sample["status"] for sample in samples), key=WORST_FIRST.index)
    told = new if status == new.status else old if status == old.status else RowResult(status=status)
    first = {SAMPLE_FIELDS.get(name, name): value for name, value in samples[0].items()}
    fields: dict[str, Any] = first | {"status": status, "cause": told.cause, "error": told.error}
    return replace(new, **fields, samples=samples, spent=new.tokens_spent)


def _stays(old: str, new: str) -> bool:
    """Part of an answer beats none."""
    return old == "ok" or (old == "truncated" and new in FAILED)
