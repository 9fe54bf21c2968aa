"""Putting the report together. Every value is escaped, and the page may load nothing and run only our script."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2
from markupsafe import Markup

from shardgen.errors import shown
from shardgen.monitoring.archive import read_archive
from shardgen.outputs.folder import OutputFolder
from shardgen.tools.published import PublishedResults
from shardgen.tools.report.cards import clipped, read_rows
from shardgen.tools.report.charts import EVENTS, length_chart, speed_chart
from shardgen.tools.report.inputs import add_inputs
from shardgen.tools.report.overview import Overview, read_overview
from shardgen.tools.report.places import common_rows
from shardgen.tools.report.sample import chosen
from shardgen.tools.report.settings import settings_table
from shardgen.types.answer import DONE, WORST_FIRST

MAX_BYTES = 18_000_000
BEST_FIRST = (*DONE, *(status for status in reversed(WORST_FIRST) if status not in DONE))
LENGTH_TITLES = {"prompt_tokens": "Rows by prompt tokens", "completion_tokens": "Rows by output tokens"}


@dataclass
class ShownJob:
    name: str
    published: PublishedResults
    overview: Overview

    @property
    def charts(self) -> list[tuple[str, Markup]]:
        """Each with its title."""
        lengths, by_rows = self.overview.lengths, all(ask.choices for ask in self.overview.asks)
        charts = [speed_chart(read_archive(self.published.output, EVENTS), by_rows)]
        charts += [
            (title, length_chart(lengths[name], title)) for name, title in LENGTH_TITLES.items() if lengths[name]
        ]
        return [(title, Markup(chart)) for title, chart in charts]


def make_report(outputs: Sequence[OutputFolder]) -> bytes:
    """Several jobs are shown side by side, on the rows that they share."""
    results = list(map(PublishedResults, outputs))
    spans = common_rows(results) if len(results) > 1 else None
    jobs = [ShownJob(name, one, read_overview(one, spans)) for name, one in zip(_names(outputs), results, strict=True)]
    rows = read_rows(results, chosen([job.overview.sample for job in jobs]))
    missed = min(add_inputs(one, [row.cards[number] for row in rows]) for number, one in enumerate(results))
    style, script = map(_read, ("page.css", "page.js"))
    values = {
        "style": Markup(style),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "jobs": jobs,
        "total": jobs[0].overview.rows,
        "statuses": [status for status in BEST_FIRST if any(job.overview.counts[status] for job in jobs)],
        "settings": settings_table(results),
        "charts": [job.charts for job in jobs],
        "missed": missed,
    }
    template = _environment().get_template("page.html")
    while len(content := template.render(values, rows=rows).encode(errors="replace")) > MAX_BYTES and len(rows) > 1:
        rows = [row for number, row in enumerate(rows) if number % 5 != 1]
    return content


def _names(outputs: Sequence[OutputFolder]) -> list[str]:
    """The fewest last parts of the paths that tell the jobs apart."""
    paths = [shown(output.location).rstrip("/").split("/") for output in outputs]
    for length in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-length:]) for parts in paths])) == len(paths):
            break
    return names


def _read(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text("utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(count="{:,}".format, number=_number, share=_share, clipped=clipped)
    environment.globals["BEST_FIRST"] = BEST_FIRST
    return environment


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _share(rows: int, total: int) -> str:
    """A few failures among millions must not read as none."""
    text = f"{100 * rows / max(1, total):.1f}%"
    return "<0.1%" if text == "0.0%" and rows else ">99.9%" if text == "100.0%" and rows < total else text
