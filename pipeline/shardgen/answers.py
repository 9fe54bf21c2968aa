"""A row with several named answers, as `--ask` gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardgen.records import FAILED, RowResult

# The row's status is that of its worst answer.
WORST_FIRST = (*FAILED, "truncated", "empty", "ok")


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
    return replace(combined(answers), spent=new.tokens_spent)


def _better(old: RowResult | None, new: RowResult) -> RowResult:
    """Part of an answer beats none."""
    return old if old and (old.status == "ok" or (old.status == "truncated" and new.status in FAILED)) else new
