"""`shardgen generate`: one answer, shown as it grows."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, TextIO

from shardgen.errors import BadJobError, JobError, printable
from shardgen.media.modalities import is_tiff
from shardgen.outputs.answers import OPTIONAL_TYPES
from shardgen.settings import SingleSettings
from shardgen.types.answer import FAILED, Result, Sample
from shardgen.types.fields import validate
from shardgen.types.request import Request


def generate_one(request: Request, values: Mapping[str, Any], as_json: bool) -> None:
    settings = validate(SingleSettings, values)
    if not ((request.prompt or "").strip() or request.audio):
        raise BadJobError("the prompt is empty")
    from shardgen.api.generator import StreamingGenerator, as_result
    from shardgen.models.loading import silence_progress_bars

    silence_progress_bars()
    answer, thinking = _TextStreamer(sys.stdout, settings.stop), _TextStreamer(sys.stderr, ())

    def show(sample: Sample) -> None:
        thinking.show(sample.reasoning or "", is_final=bool(sample.text))
        answer.show(sample.text or "")

    with redirect_stdout(sys.stderr):
        generator = StreamingGenerator(**{name: getattr(settings, name) for name in settings.model_fields_set})
        started = time.perf_counter()
        has_parts = request.document or request.audio or settings.split or settings.sound
        is_one_text = not (has_parts or any(map(is_tiff, request.images or ())) or settings.choice or settings.n > 1)
        output = generator.answer(request, on_text=show if is_one_text and not as_json else None)
        result, seconds = as_result(output, None), time.perf_counter() - started
    if result.status in FAILED:
        answer.show("" if as_json or is_one_text else result.generated_text or "", is_final=True)  # of the other parts
        raise (BadJobError if result.status == "invalid" else JobError)(result.error)
    if as_json:
        counts = {"prompt_tokens": result.prompt_tokens, "completion_tokens": output.completion_tokens}
        report: dict[str, Any] = {"text": result.generated_text, **counts, "total_tokens": sum(counts.values())}
        report |= {
            "latency_ms": round(1000 * seconds, 1),
            "tokens_per_second": round(counts["completion_tokens"] / seconds, 2),
        }
        report |= {"reasoning": result.reasoning, "status": result.status, "finish_reason": result.finish_reason}
        optional = (*OPTIONAL_TYPES, "samples")
        report |= {name: value for name, value in vars(result).items() if name in optional and value is not None}
        print(json.dumps(report | {name: generator.savings[name] for name in ("drafted_tokens", "accepted_tokens")}))
    else:
        thinking.show(result.reasoning or "", is_final=True)
        texts = [sample["text"] or "" for sample in result.samples or ()] or [result.generated_text or ""]
        answer.show("\n\n".join(texts), is_final=True)
        for line in _probabilities(result, settings.choice or ()):
            print(printable(line), file=sys.stderr)
    if result.status != "ok":
        print(f"shardgen: {result.status}: {result.error or result.cause}", file=sys.stderr)


def _probabilities(result: Result, choices: Sequence[str]) -> Iterator[str]:
    yield from (f"{share:8.4f}  {text}" for text, share in zip(choices, result.choice_probs or (), strict=False))
    for place, (token, logprob) in enumerate(zip(result.tokens or (), result.token_logprobs or (), strict=True)):
        tops = result.top_logprobs[place] if result.top_logprobs else ()
        others = ", ".join(f"{top['token']!r} {top['logprob']:.3f}" for top in tops)
        yield f"{logprob:8.3f}  {token!r:16}{others}".rstrip()


class _TextStreamer:
    """Writes a growing text once, holding back an ending that may yet change."""

    def __init__(self, stream: TextIO, stops: Sequence[str]) -> None:
        self._stream, self._stops, self._written, self._ended = stream, stops, 0, False

    def show(self, text: str, is_final: bool = False) -> None:
        if not is_final:
            text = text.rstrip("\ufffd")  # half of a character
            begun = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[: n + 1].strip()))
            text = text[: max(0, len(text) - max(begun, default=-1) - 1)].rstrip()
        new, self._written = text[self._written :], max(self._written, len(text))
        if self._stream.isatty():
            new = "".join(c if c in "\n\t" or c > "\x9f" else printable(c) for c in new)
        if is_final and self._written and not self._ended:
            new, self._ended = new + "\n", True
        self._stream.write(new)
        self._stream.flush()
