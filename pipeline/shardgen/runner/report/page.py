"""Putting the report together. Every value is escaped, and the page may load nothing and run only our script."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from markupsafe import Markup

from shardgen.runner.monitoring.journal import read_journal
from shardgen.runner.report.charts import EVENTS, length_chart, throughput_chart
from shardgen.runner.report.inputs import add_inputs
from shardgen.runner.report.sample import ORDER, take_sample
from shardgen.storage.export import Published
from shardgen.storage.output import OutputFolder

MOST_BYTES = 18_000_000
SHOWN_CAUSES = 8


def make_report(output: OutputFolder) -> bytes:
    published = Published(output)
    sample = take_sample(published)
    missed = add_inputs(published, sample.cards)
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
        "counts": {status: sample.counts[status] for status in ORDER if sample.counts[status]},
        "tokens": {name: sum(length * n for length, n in own.items()) for name, own in sample.lengths.items()},
        "causes": sample.causes.commonest(SHOWN_CAUSES),
        "throughput": Markup(throughput_chart(read_journal(output, EVENTS))),
        "lengths": {name: Markup(length_chart(own, name.replace("_", " "))) for name, own in sample.lengths.items()},
        "missed": missed,
    }
    template, cards = environment.from_string(page), sample.cards
    while len(content := template.render(values, cards=cards).encode(errors="replace")) > MOST_BYTES and len(cards) > 1:
        cards = [card for number, card in enumerate(cards) if number % 5 != 1]
    return content
