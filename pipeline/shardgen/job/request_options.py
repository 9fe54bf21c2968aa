"""Which options of OpenAI requests a job leaves unused, and why."""

import pyarrow as pa

from shardgen.records import REQUEST_OPTIONS
from shardgen.settings import JobSpec, flag

# By the column that an option's results need.
COLUMNS = {"n": "samples", "logprobs": "logprob", "top_logprobs": "top_logprobs"}


def overridden_options(spec: JobSpec) -> dict[str, str]:
    """A setting that was given wins, also if it has its default value. Returns that setting, by option."""
    given = {name: name for name in REQUEST_OPTIONS if name in spec.model_fields_set}
    if "logprobs" in given and not spec.logprobs:
        given["top_logprobs"] = "logprobs"
    for name in ("json_schema", "answer_prefix"):
        given |= {"response_format": name} if getattr(spec, name) is not None else {}
    if spec.choice:
        given |= {name: "choice" for name in REQUEST_OPTIONS if "logprobs" not in name}
    return dict.fromkeys(REQUEST_OPTIONS, "ask") if spec.ask else given


def unused_options(spec: JobSpec, schema: pa.Schema) -> dict[str, str]:
    """With the reason, in words that follow "as". A job's columns are fixed by its first run."""
    reason = "the results of this job have no column for that; choose another --output"
    unused = {name: reason for name, column in COLUMNS.items() if column not in schema.names}
    return unused | {name: f"{flag(setting)} decides" for name, setting in overridden_options(spec).items()}
