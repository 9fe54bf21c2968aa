"""Which options of OpenAI requests a job's own settings replace, and which its results have no place for."""

import pyarrow as pa

from shardgen.records import REQUEST_OPTIONS
from shardgen.settings import JobSpec

# By the column that an option's results need.
COLUMNS = {"n": "samples", "logprobs": "logprob", "top_logprobs": "top_logprobs"}


def overridden_options(spec: JobSpec) -> dict[str, str]:
    """A setting that was given wins, also if it has its default value. Returns that setting, by option."""
    given = {name: name for name in REQUEST_OPTIONS if name in spec.model_fields_set}
    if "logprobs" in given and not spec.logprobs:
        given["top_logprobs"] = "logprobs"
    if spec.json_schema is not None:
        given |= dict.fromkeys(("response_format", "structured_outputs"), "json_schema")
    if spec.choice:
        given |= {name: "choice" for name in REQUEST_OPTIONS if "logprobs" not in name}
    return dict.fromkeys(REQUEST_OPTIONS, "ask") if spec.ask else given


def options_without_column(schema: pa.Schema) -> list[str]:
    """A job's columns are fixed by its first run."""
    return [name for name, column in COLUMNS.items() if column not in schema.names]
