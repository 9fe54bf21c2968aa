"""A job's results as the output of OpenAI's Batch API. Each line has the form of its request's endpoint."""

import time
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.results import ENDPOINTS_KEY, read_by_row, read_causes
from shardgen.outputs.schema import answer_fields_in
from shardgen.tools.export.base import ExportOptions
from shardgen.tools.export.tables import json_rows, to_file, write_lines
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import FAILED, token_bytes

Json = dict[str, Any]
UNANSWERED = (*FAILED, "rejected", "skipped")
UNLIKELY = -9999.0  # OpenAI's stand-in for a probability of 0


def export_openai(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    if len(asks := published.job.asks) > 1:
        raise BadJobError(f"a line of this format has one answer, and the job has {', '.join(asks)}; use jsonl")
    return to_file(published, options, partial(write_lines, _lines(published, options.statuses)))


def _lines(published: PublishedResults, statuses: Collection[str]) -> Iterator[Json]:
    names, created = ["id", "source", "row", *pa.schema(answer_fields_in(published.schema)).names], int(time.time())
    for saved in published.saved:
        causes, endpoints = read_causes(saved), read_by_row(saved, ENDPOINTS_KEY)
        rows = (row for _, batch in read_batches(*saved.file, names) for row in json_rows(batch))
        for index, row in enumerate(rows):
            if row["status"] in statuses:
                name = f"{saved.file.entry.name.removesuffix('.parquet')}-{index}"
                head = {"id": name, "created": created, "model": published.job.model}
                yield _line(row, head, endpoints.get(index, "chat"), causes.get(index))


def _line(row: Json, head: Json, endpoint: str, cause: str | None) -> Json:
    samples = row.get("samples") or [row | {"text": row["generated_text"]}]
    answers = {index: sample for index, sample in enumerate(samples) if sample["status"] not in UNANSWERED}
    response = error = None
    if row["status"] in UNANSWERED:
        error = {"code": cause or row["status"], "message": row["error"] or "the row was skipped"}
    elif failed := [index for index in range(len(samples)) if index not in answers]:
        error = {"code": samples[failed[0]]["status"], "message": f"the samples with these indices failed: {failed}"}
    if answers:
        prompt, completion = row["prompt_tokens"], sum(sample["completion_tokens"] for sample in samples)
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        response = {"status_code": 200, "request_id": head["id"], "body": BODIES[endpoint](head, answers, usage)}
    custom_id = f"{row['source']}:{row['row']}" if row["id"] is None else str(row["id"])
    return {"id": f"batch_req_{head['id']}", "custom_id": custom_id, "response": response, "error": error}


def _chat_completion(head: Json, answers: dict[int, Json], usage: Json) -> Json:
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": answer["text"], "refusal": None}
            | ({"reasoning": answer["reasoning"]} if answer.get("reasoning") else {}),
            "logprobs": {"content": _token_entries(answer), "refusal": None} if answer.get("tokens") else None,
            "finish_reason": _finish_reason(answer),
        }
        for index, answer in answers.items()
    ]
    return head | {"id": f"chatcmpl-{head['id']}", "object": "chat.completion", "choices": choices, "usage": usage}


def _text_completion(head: Json, answers: dict[int, Json], usage: Json) -> Json:
    def logprobs(entries: list[Json]) -> Json:
        starts = accumulate((_characters(one["bytes"]) for one in entries[:-1]), initial=0)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries
            ],
            "text_offset": list(starts),
        }

    choices = [
        {
            "index": index,
            "text": answer["text"],
            "logprobs": logprobs(_token_entries(answer)) if answer.get("tokens") else None,
            "finish_reason": _finish_reason(answer),
        }
        for index, answer in answers.items()
    ]
    return head | {"id": f"cmpl-{head['id']}", "object": "text_completion", "choices": choices, "usage": usage}


def _response(head: Json, answers: dict[int, Json], usage: Json) -> Json:
    output = [
        {
            "id": f"msg_{head['id']}-{index}",
            "type": "message",
            "role": "assistant",
            "status": "incomplete" if answer["status"] == "truncated" else "completed",
            "content": [
                {"type": "output_text", "text": answer["text"], "annotations": [], "logprobs": _token_entries(answer)}
            ],
        }
        for index, answer in answers.items()
    ]
    return {
        "id": f"resp_{head['id']}",
        "object": "response",
        "created_at": head["created"],
        "model": head["model"],
        "status": output[0]["status"],
        "incomplete_details": {"reason": "max_output_tokens"} if output[0]["status"] == "incomplete" else None,
        "output": output,
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        },
    }


BODIES = {"chat": _chat_completion, "completions": _text_completion, "responses": _response}


def _finish_reason(answer: Json) -> str:
    return "length" if answer["status"] == "truncated" else "stop"


def _token_entries(answer: Json) -> list[Json]:
    def entry(token: str, logprob: float | None, **_: Any) -> Json:
        return {"token": token, "logprob": UNLIKELY if logprob is None else logprob, "bytes": list(token_bytes(token))}

    tokens = answer.get("tokens") or []
    tops = answer.get("top_logprobs") or [[]] * len(tokens)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(**one) for one in top]}
        for token, logprob, top in zip(tokens, answer.get("token_logprobs") or [], tops, strict=True)
    ]


def _characters(data: list[int]) -> int:
    """Those that start in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
