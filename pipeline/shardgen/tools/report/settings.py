"""The settings that made each job's answers, as a table."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardgen.errors import shown, without_secrets
from shardgen.settings import JobSpec
from shardgen.tools.published import PublishedResults
from shardgen.tools.report.cards import clipped

ALWAYS_SHOWN = ("max_new_tokens",)
COMMIT_DIGITS = 12


class Setting(NamedTuple):
    name: str  # as in a job file
    values: Sequence[str]  # one for each job
    differs: bool


def settings_table(jobs: Sequence[PublishedResults]) -> list[Setting]:
    """Leaves out those that are at their defaults in every job."""
    own, table = list(map(_settings, jobs)), []
    for name in dict.fromkeys(name for settings in own for name in settings):
        texts = [settings.get(name) or _unset(name) for settings in own]
        table.append(Setting(name, list(map(clipped, texts)), len(set(texts)) > 1))
    return table


def _settings(published: PublishedResults) -> dict[str, str]:
    job = published.job
    # A folder may hold other weights at another time.
    files = job.model_files and hashlib.sha256(json.dumps(job.model_files, sort_keys=True).encode()).hexdigest()
    values: dict[str, Any] = {
        "model": shown(job.model),
        "revision": (job.commit or "")[:COMMIT_DIGITS] or job.revision,
        "digest of the model's files": str(files or "")[:COMMIT_DIGITS],
        "adapter's revision": (job.adapter_commit or "")[:COMMIT_DIGITS],
        "dtype": job.dtype,
        "input": "\n".join(map(shown, published.manifest.inputs)),
    }
    values = {name: value for name, value in values.items() if value}
    stored = {**job.settings, "ask": None, "media_placeholders": job.media_placeholders}
    values |= {name: value for name, value in sorted(stored.items()) if _is_set(name, value)}
    values |= {f"ask.{name}.{key}": value for name, ask in job.asks.items() for key, value in ask.items()}
    texts = {name: _text(value) for name, value in values.items() if value is not None}
    # An ask's examples may have media at a signed URL.
    return {name: without_secrets(text) if name.endswith(".examples") else text for name, text in texts.items()}


def _default(name: str) -> Any:
    field = JobSpec.model_fields.get(name)
    return None if field is None or field.is_required() else field.get_default(call_default_factory=True)


def _is_set(name: str, value: Any) -> bool:
    if name in ALWAYS_SHOWN or name == "media_placeholders":
        return value is not None
    return value is not None and value != _default(name) and bool(value or _default(name))


def _unset(name: str) -> str:
    default = _default(name)
    return f"{_text(default)} (default)" if isinstance(default, int | float) else "(not set)"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
