"""A job's status for a person."""

from datetime import timedelta

from shardgen.tools.status import JobStatus, ShardStatus

SHOWN_SHARDS = 20


def status_lines(status: JobStatus, all_shards: bool) -> list[str]:
    lines = [
        f"Job:      {status.model} into {status.output}",
        f"Shards:   {_listed(status.shard_counts)}",
        f"Rows:     {status.rows_done} of {'about ' if status.rows_estimated else ''}{status.rows} done"
        + (f": {_listed(status.counts)}" if status.rows_done else ""),
        f"Workers:  {status.workers or 'none'} running",
    ]
    if status.rows_per_second is not None:
        speed = f"{status.rows_per_second:.4g} rows and {status.tokens_per_second:.0f} tokens a second"
        lines.append(f"Speed:    {speed}{'' if status.workers else ' in the latest run'}")
    if status.seconds_left:
        lines.append(f"Left:     {timedelta(seconds=round(status.seconds_left))} at that speed")
    if status.errors:
        lines += [
            "",
            "Commonest errors, with an example of each kind:",
            *(f"{error['rows']:>9}  {error['example']}" for error in status.errors),
        ]

    shards = status.shards
    if not all_shards and len(shards) > SHOWN_SHARDS:
        shards = [shard for shard in shards if shard.state != "done"][:SHOWN_SHARDS]
    if shards:
        lines += ["", f"{'shard':>9}  {'state':10}{'rows done':>17}  input", *map(_shard_line, shards)]
    if shards and len(shards) < len(status.shards):
        lines.append(f"{'':11}and {len(status.shards) - len(shards)} more; --all-shards lists them")

    audit = status.audit
    lines += ["", "Audit passed: each input row has exactly one result." if audit.ok else "Audit failed:"]
    lines += [f"  {text}" for text in audit.problems] + [f"  Note: {text}" for text in audit.remarks]
    return lines


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items() if count)


def _shard_line(shard: ShardStatus) -> str:
    where = shard.source + (f" from row {shard.first_row}" if shard.first_row else "")
    where += "" if shard.input == "same" else f" ({shard.input})"
    return f"{shard.shard:>9}  {shard.state.replace('_', ' '):10}{f'{shard.rows_done}/{shard.rows}':>17}  {where}"
