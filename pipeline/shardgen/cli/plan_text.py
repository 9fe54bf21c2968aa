"""A plan for a person."""

import shutil
import textwrap
from collections.abc import Iterator

from shardgen.causes import message_pattern
from shardgen.errors import counted
from shardgen.tools.plan.first_request import FirstRequest
from shardgen.tools.plan.plan import Plan

BAR_WIDTH = 30
SHOWN_CAUSES = 10
SHOWN_WARNINGS = 30
SHOWN_CHARACTERS = 1500


def plan_lines(plan: Plan) -> Iterator[str]:
    yield f"Model:    {plan.model} in {plan.dtype}, {plan.engine} engine, batch size {plan.batch_size}"
    shards, files = counted(plan.shards, "shard"), counted(plan.files, "file")
    yield f"Input:    {'about ' if plan.rows_estimated else ''}{counted(plan.rows, 'row')} in {shards}, from {files}"
    if plan.rows_left < plan.rows:
        yield f"Left:     {counted(plan.rows_left, 'row')} in {counted(plan.shards_left, 'shard')}"
    if plan.rows_read:
        carried = f"; only carried: {', '.join(plan.columns_carried)}" if plan.columns_carried else ""
        yield f"Columns:  used: {', '.join(plan.columns_used) or 'none'}{carried}"
        read = f"a sample of {counted(plan.rows_read, 'row')}; --all reads every one" if plan.sampled else "every row"
        yield f"Read:     {read}"
        if plan.parts:
            in_all = f", so about {plan.parts * plan.rows // plan.rows_read:,} in all" if plan.sampled else ""
            some = f"; {plan.parts_read:,} were prepared, and --all prepares each" * (plan.parts_read < plan.parts)
            yield f"Parts:    {plan.parts:,}{in_all}{some}"
        if plan.skipped_rows:
            yield f"Skipped:  {plan.skipped_rows:,} ({plan.skipped_rows / plan.rows_read:.1%})"
        yield from _bad_rows(plan)
    for text in plan.warnings[:SHOWN_WARNINGS]:
        yield from _wrapped("Warning:", text)
    if len(plan.warnings) > SHOWN_WARNINGS:
        yield f"          and {len(plan.warnings) - SHOWN_WARNINGS} more; --json lists them"
    for first in plan.first_requests:
        yield from _first_request(first)
    yield from _lengths(plan)
    yield from _memory(plan)
    yield from _cost(plan)


def _wrapped(label: str, text: str) -> list[str]:
    width = min(110, shutil.get_terminal_size((110, 0)).columns)
    return textwrap.wrap(
        text,
        width,
        initial_indent=f"{label:10}",
        subsequent_indent=" " * 10,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _cost(plan: Plan) -> Iterator[str]:
    if not (cost := plan.cost):
        return
    yield from ("", f"Cost:     {_duration(cost.gpu_hours, 'GPU-')} for {counted(cost.rows, 'row')}")
    dollars = f", and {_dollars(cost.dollars)}" if cost.dollars else "; --gpu-price adds dollars"
    yield f"{'':10}{_duration(cost.hours)} on {counted(cost.gpus, 'GPU')}{dollars}"
    yield from _wrapped("Basis:", f"{cost.basis}.")
    if cost.gpu_hours[0] < cost.gpu_hours[1]:
        yield f"{'':10}For a measured figure, run a trial with --limit on the GPU, and give its output as --earlier."


def _duration(hours: tuple[float, float], prefix: str = "") -> str:
    unit, factor = next(
        (pair for pair in (("hours", 1), ("minutes", 60)) if hours[1] * pair[1] >= 1), ("seconds", 3600)
    )
    if hours[1] * factor < 1:
        return f"under 1 {prefix}second"
    ends = (end * factor for end in hours)
    return (
        " to ".join(dict.fromkeys(f"{end:,.0f}" if end >= 100 else f"{round(end, 3):.3g}" for end in ends))
        + f" {prefix}{unit}"
    )


def _dollars(ends: tuple[float, float]) -> str:
    if ends[1] < 0.01:
        return "under $0.01"
    return " to ".join(dict.fromkeys(f"${end:,.0f}" if end >= 100 else f"${end:.2f}" for end in ends))


def _bad_rows(plan: Plan) -> Iterator[str]:
    share = plan.bad_rows / plan.rows_read
    in_all = f", so about {round(share * plan.rows_left):,} in all" if plan.sampled else ""
    yield f"Bad rows: {plan.bad_rows:,} ({share:.1%}){in_all}" if plan.bad_rows else "Bad rows: none"
    for cause in plan.bad_row_causes[:SHOWN_CAUSES]:
        yield f"{cause.rows:>9,} {cause.examples[0]['error']}"
        first = message_pattern(cause.examples[0]["error"])
        for_first = [example for example in cause.examples if message_pattern(example["error"]) == first]
        yield f"{'':10}such as " + ", ".join(f"{example['source']} row {example['row']}" for example in for_first)
        for other in (example for example in cause.examples if example not in for_first):
            yield f"{'':10}or {other['source']} row {other['row']}: {other['error']}"


def _first_request(first: FirstRequest) -> Iterator[str]:
    subject = f"{first.ask} for {first.source}" if first.ask else first.source
    yield from ("", f"Request:  {subject} row {first.row} as the model gets it, in {counted(first.tokens, 'token')}")
    text, half = first.text, SHOWN_CHARACTERS // 2
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} more characters; --json has all]\n{text[-half:]}"
    yield from (f"{'':8}| {line}" for line in text.split("\n"))
    for index, media in enumerate(first.media or ["none: the model gets no media"]):
        yield f"{'' if index else 'Media:':10}{media}"


def _lengths(plan: Plan) -> Iterator[str]:
    if not (tokens := plan.prompt_tokens):
        return
    yield ""
    yield f"Prompts:  {tokens.min:,} to {tokens.max:,} tokens; median {tokens.median:,}, 95% within {tokens.p95:,}"
    yield f"{'tokens':>19}{'rows':>10}{'visual':>8}"
    limit = max(bin.rows for bin in plan.histogram)
    for bin in plan.histogram:
        bar = "#" * -(-BAR_WIDTH * bin.rows // limit)
        yield f"{f'{bin.low}-{bin.high}':>19}{bin.rows:>10,}{bin.visual_tokens / (bin.tokens or 1):>8.0%}  {bar}"
    groups = plan.groups
    waste = f"padding {'would waste' if groups.packed else 'wastes'} {groups.padding_waste:.1%} of their tokens"
    yield (
        f"Groups:   {groups.count:,} of up to {counted(groups.largest, 'row')}; {waste}"
        + (", but they are packed" if groups.packed else "")
    )


def _memory(plan: Plan) -> Iterator[str]:
    memory = plan.memory
    verdict = "fits" if memory.fits else "DOES NOT FIT" if not memory.cache_bytes else "the longest rows DO NOT FIT"
    yield from ("", f"Memory:   {verdict} on one {memory.gpu}")
    for size, use in (
        (memory.gpu_bytes, "in all"),
        (memory.weights_bytes, "weights"),
        (memory.working_bytes, "working memory, estimated"),
        (memory.cache_bytes, "cache"),
        (memory.cache_needed_bytes, "of cache would hold a full batch with every row at its token limit"),
    ):
        yield f"{size / 2**30:>15,.1f} GiB {use}"
