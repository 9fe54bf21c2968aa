"""What the output folders of earlier releases need, so that they resume whole. Nothing here is for a new job."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa


class Rules(NamedTuple):
    """How a job reads and answers its rows. They are fixed when it begins, so that all of its rows are alike."""

    line_temperature: float | None = 1  # of an OpenAI line that sets none
    refuses_options: bool = True  # a line's, for which the results have no column. Otherwise they are left out
    checks_tars: bool = True  # otherwise links are skipped, and members may be in any order
    seeds_by_place: bool = True  # a tar's samples, whose keys may repeat
    records_reads: bool = True  # whether each answer lists the files that it was made from
    finds_more_media: bool = True  # in `conversations` under a template, and in img2dataset's under --prompt-column
    detects_code_pages: bool = True  # otherwise the results' columns are named as if all were Windows-1252
    has_steps: bool = True  # otherwise a name in a template is a column's, even if an ask's answer has it too
    has_parts: bool = True  # otherwise sound and PDFs are no media, in folders, tars and columns


BEFORE_CAUSES = Rules(None, False, False, False, False, False, False, False, False)
# A file's digest covers an OpenAI line in two parts: these options, and the rest of its body. A line with one of the
# neutral values counts as one without it. Both lists must stay as they are.
DIGESTED_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop"),
    *("n", "logprobs", "top_logprobs", "response_format"),
)
NEUTRAL = {"n": 1, "top_logprobs": 0, "frequency_penalty": 0, "presence_penalty": 0, "stream": False, "echo": False}
# A job whose record lacks one of these settings was begun before it existed, and goes on with this value.
BEFORE_SETTINGS = {"max_image_tokens": 0, "max_video_tokens": 0}


def rules_of(schema: pa.Schema) -> Rules:
    """By the columns of a job's results."""
    return Rules() if "cause" in schema.names else BEFORE_CAUSES


def reads_as_tables(sizes: Mapping[str, int], label: str | None, tables: Mapping[str, str]) -> bool:
    """Whether a job has taken another's result files as plain Parquet, as every job once did, and so goes on with that.

    `sizes` are those files', by name. `label` is their folder's among the job's roots, unless that is new or has moved.
    `tables` has the signature of each source that the job reads plainly.
    """
    if label is not None:
        return any(f"{label}/{name}".removeprefix("/") in tables for name in sizes)
    return any(one.startswith(f"{sizes.get(source.rpartition('/')[2])}:") for source, one in tables.items())


def was_skipped(name: str, modality: str | None) -> bool:
    """Whether a job without `has_parts` passed over this file in a folder. It took an .m4a for a clip."""
    return modality in ("audio", "document") and not name.lower().endswith(".m4a")


def job_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Of a manifest's entry. The chat format used to stand beside the job."""
    return {"chat_format": entry.get("chat_format"), **entry["job"]}


def garbled(name: str, code_page: str) -> str:
    """A column's name as it was read without `detects_code_pages`."""
    return name.encode(code_page, "replace").decode("cp1252", "replace")


def ask_values(row: Mapping[str, Any], name: str, is_first: bool) -> dict[str, Any]:
    """What a row says of an ask that has no columns for its error and counts.

    The usual columns are the first ask's, except that the error is the worst one's.
    """
    is_worst = (row.get("error") or "").startswith(f"{name}: ")
    error = {"cause": row["cause"], "error": row["error"].removeprefix(f"{name}: ")} if is_worst else {}
    return {**(row if is_first else {}), "cause": None, "error": None, **error}
