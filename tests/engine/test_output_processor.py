import pytest

from shardgen.api.generator import as_result
from shardgen.engine.output_processor import OutputProcessor
from shardgen.types.answer import Failure
from shardgen.types.prepared import Completion, SamplingParams
from support.tiny import byte_tokenizer


@pytest.mark.parametrize(
    ("output", "failure", "status", "reason", "text"),
    [
        (" hi\n<|im_end|>", None, "ok", "eos", "hi"),
        ("hi<end>", None, "ok", "eos", "hi"),
        ("hi", None, "truncated", "length", "hi"),
        ("  ", None, "truncated", "length", ""),
        ("<|im_end|>", None, "empty", "eos", ""),
        (" \n<|im_end|>", None, "empty", "eos", ""),
        ("<|im_start|>8<|im_end|>", None, "ok", "eos", "<|im_start|>8"),
        ("", Failure("out_of_memory", "why"), "oom", None, None),
        ("hi", Failure("model_error", "why"), "error", None, "hi"),
    ],
)
def test_statuses(output, failure, status, reason, text):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<end>"])  # an end marker that is not flagged as special
    process = OutputProcessor(tokenizer, frozenset(tokenizer.convert_tokens_to_ids(["<|im_end|>", "<end>"])))
    tokens = tokenizer.encode(output, add_special_tokens=False)
    completion = Completion(0, 9, tokens, failure, "eos" if output.endswith(">") else "length")
    result = as_result(process([completion], SamplingParams()), None)
    assert (result.status, result.finish_reason, result.generated_text) == (status, reason, text)
    assert (result.prompt_tokens, result.completion_tokens) == (9, len(tokens))
    assert (result.error is None) == (result.cause is None) == (status == "ok")
