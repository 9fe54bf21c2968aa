"""Putting the report together. Every value is escaped, and the page may load nothing and run only our script."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from markupsafe import Markup

from shardgen.monitoring.archive import read_archive
from shardgen.outputs.folder import OutputFolder
from shardgen.tools.published import PublishedResults
from shardgen.tools.report.charts import EVENTS, length_chart, throughput_chart
from shardgen.tools.report.inputs import add_inputs
from shardgen.tools.report.overview import ORDER, read_overview

MAX_BYTES = 18_000_000
SHOWN_CAUSES = 8


def make_report(output: OutputFolder) -> bytes:
    published = PublishedResults(output)
    overview = read_overview(published)
    missed = add_inputs(published, overview.cards)
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["count"] = "{:,}".format
    values = {
        "style": Markup(style),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "published": published,
        "counts": {status: overview.counts[status] for status in ORDER if overview.counts[status]},
        "tokens": {name: sum(length * n for length, n in counts.items()) for name, counts in overview.lengths.items()},
        "causes": overview.causes.commonest(SHOWN_CAUSES),
        "throughput": Markup(throughput_chart(read_archive(output, EVENTS))),
        "lengths": {
            name: Markup(length_chart(counts, name.replace("_", " "))) for name, counts in overview.lengths.items()
        },
        "missed": missed,
    }
    template, cards = environment.from_string(page), overview.cards
    while len(content := template.render(values, cards=cards).encode(errors="replace")) > MAX_BYTES and len(cards) > 1:
        cards = [card for number, card in enumerate(cards) if number % 5 != 1]
    return content
