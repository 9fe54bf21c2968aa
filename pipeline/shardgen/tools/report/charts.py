"""The report's charts, as SVG. They hold only numbers and our own words."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from shardgen.monitoring.events import Event

EVENTS = ("model_loaded", "endpoint_ready", "progress", "oom_split")
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 540, 170, 56, 18, 26
COLOURS = ("#2f6fde", "#e08a1e", "#1c9c6b", "#a355c9", "#d2527f", "#2aa3b8", "#8a7a25", "#6b7280")
# At most, for a worker. With many workers each has fewer.
MAX_POINTS, ALL_POINTS = 400, 60_000
BINS = 24
# Rows finish in bursts, so a speed over less time than this would be a spike.
SHORTEST_S = 5


def speed_chart(events: Iterable[Event], by_rows: bool) -> tuple[str, str]:
    """Returns its title too. Labels are scored and not generated, so a job of labels is measured `by_rows`."""
    lines: defaultdict[int, list[list[tuple[float, float]]]] = defaultdict(list)  # by worker: one for each start
    splits, restarts, rows = list[float](), list[float](), dict[int, float]()
    title = "Rows a second" if by_rows else "Tokens a second"
    for event in events:
        time, worker = datetime.fromisoformat(event["utc"]).timestamp(), int(event["worker"])
        if event["event"] == "oom_split":
            splits.append(time)
        elif event["event"] in ("model_loaded", "endpoint_ready"):
            if lines[worker]:
                restarts.append(time)
            lines[worker].append([(time, 0)])
            rows[worker] = 0
        elif lines[worker] and not by_rows and (speed := event.get("recent_tokens_per_second")) is not None:
            lines[worker][-1].append((time, float(speed)))
        elif lines[worker] and by_rows and (mean := event.get("rows_per_second")) is not None:
            # That is a mean since the model loaded. `new_rows` would not do, as the archive leaves events out.
            line = lines[worker][-1]
            if len(line) == 1 or time - line[-1][0] >= SHORTEST_S:
                before, rows[worker] = rows[worker], mean * (time - line[0][0])
                line.append((time, mean if len(line) == 1 else max(0, rows[worker] - before) / (time - line[-1][0])))
    points = [point for segments in lines.values() for line in segments for point in line]
    if not points:
        return title, '<p class="note">The output folder holds no events.</p>'
    start, top = min(points)[0], _round_up(max(speed for _, speed in points) or 1)
    span, steps = max(1, max([max(points)[0], *splits]) - start), min(MAX_POINTS, ALL_POINTS // len(lines))

    def x(time: float) -> float:
        return round(LEFT + (WIDTH - LEFT - 12) * (time - start) / span, 1)

    shapes, legend = _grid(top), []
    for share, anchor in ((0, "start"), (1, "end")):
        when = f"{datetime.fromtimestamp(start + share * span, UTC):%d %b %H:%M:%S} UTC"
        shapes.append(f'<text x="{x(start + share * span)}" y="{HEIGHT - 6}" text-anchor="{anchor}">{when}</text>')
    for worker, segments in sorted(lines.items()):
        colour, path = COLOURS[worker % len(COLOURS)], ""
        for line in segments:
            merged: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
            for point in line[1:]:
                merged[int((point[0] - start) / span * steps)].append(point)
            means = [(part[-1][0], sum(speed for _, speed in part) / len(part)) for part in merged.values()]
            # A speed is that of the time before it.
            drawn = [(line[0][0], means[0][1]), *means] if means else []
            path += ("M" if drawn else "") + " ".join(f"{x(time)},{_y(speed, top)}" for time, speed in drawn)
        shapes.append(f'<path class="line" stroke="{colour}" d="{path}"><title>worker {worker}</title></path>')
        legend.append(
            f'<span><svg viewBox="0 0 9 9"><rect width="9" height="9" fill="{colour}"/></svg> worker {worker}</span>'
        )
    shapes += [
        f'<path class="restart" d="M{at},{TOP}V{HEIGHT - BOTTOM}"/>' for at in {round(x(time)) for time in restarts}
    ]
    shapes += [f'<path class="split" d="M{at - 5},2h10l-5,10z"/>' for at in {round(x(time)) for time in splits}]
    legend = legend if len(legend) <= len(COLOURS) else [f"<span>{len(legend)} workers, a line each</span>"]
    legend += [
        f'<span class="bad">&#9660; OOM splits: {len(splits):,}</span>',
        f"<span>&#9482; restarts: {len(restarts):,}</span>",
    ]
    return title, _svg(shapes, f"{title} over time") + f'<p class="legend">{"".join(legend)}</p>'


def length_chart(lengths: Counter[int], label: str) -> str:
    step = -(-max(lengths) // BINS)
    bins = [0] * -(-max(lengths) // step)
    for length, count in lengths.items():
        bins[(length - 1) // step] += count
    top, each = _round_up(max(bins)), (WIDTH - LEFT - 12) / len(bins)
    shapes = _grid(top)
    for number, count in enumerate(bins):
        left, y = LEFT + number * each, _y(count, top)
        size = f'width="{each - 1:.1f}" height="{HEIGHT - BOTTOM - y:.1f}"'
        title = f"<title>{number * step + 1} to {(number + 1) * step} tokens: {count:,} rows</title>"
        shapes.append(f'<rect class="bar" x="{left:.1f}" y="{y}" {size}>{title}</rect>')
        if (len(bins) - 1 - number) % 4 == 0:
            shapes.append(
                f'<text x="{left + each:.1f}" y="{HEIGHT - 6}" text-anchor="end">{(number + 1) * step:,}</text>'
            )
    return _svg(shapes, label)


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (2, 4, 6, 8, 10) if step * unit >= value)


def _y(value: float, top: float) -> float:
    return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * value / top, 1)


def _grid(top: float) -> list[str]:
    return [
        f'<path class="grid" d="M{LEFT},{_y(value, top)}H{WIDTH - 12}"/>'
        f'<text x="{LEFT - 6}" y="{_y(value, top) + 4}" text-anchor="end">{value:,.10g}</text>'
        for value in (0, top / 2, top)
    ]


def _svg(shapes: Sequence[str], label: str) -> str:
    return f'<svg class="chart" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
