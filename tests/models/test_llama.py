import pytest
import torch

from shardgen.kernels import attention
from shardgen.models.llama import LlamaDecoder
from shardgen.records import Span
from support import tiny
from support.oracle import logits_after


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, "factor": 4.0, **more}}


VARIANTS = {
    "llama": ("llama", {}),
    "biases, tied, no grouping": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4},
    ),
    "llama ignores a window": ("llama", {"sliding_window": 8}),
    "linear rope": ("llama", rope("linear")),
    "llama3 rope": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 20}),
    "qwen2 yarn": ("qwen2", rope("yarn", original_max_position_embeddings=256)),
    "qwen2 window on one layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
}


def stepped_logits(decoder, rows, prompt_lengths, pad_to=0):
    """Feeds each row its own tokens. Row i joins at step i, beside the others' decoding, in scattered pages."""
    decoder.allocate(4 * len(rows))
    decoder._cache.keys.fill_(torch.nan), decoder._cache.values.fill_(torch.nan)
    pages = torch.randperm(4 * len(rows)).view(-1, 4).tolist()
    logits = [[] for _ in rows]
    for step in range(len(rows) + max(map(len, rows))):
        spans = {}
        for index, (tokens, prompt) in enumerate(zip(rows, prompt_lengths, strict=True)):
            end = prompt + step - index
            if prompt <= end <= len(tokens):
                start = 0 if end == prompt else end - 1
                spans[index] = Span(tokens[start:end], start, pages[index][: -(-end // decoder.page_size)])
        if spans:
            for index, own in zip(spans, decoder.logits(list(spans.values()), pad_to), strict=True):
                logits[index].append(own)
    return [torch.stack(own) for own in logits]


def assert_matches(model, decoder, tolerance=1e-4, pad_to=0):
    torch.manual_seed(1)
    prompt_lengths = [1, 31, 32, 33, 70]
    rows = [
        torch.randint(256, (length + extra,)).tolist()
        for length, extra in zip(prompt_lengths, [40, 5, 2, 35, 9], strict=True)
    ]
    ours = stepped_logits(decoder, rows, prompt_lengths, pad_to)
    for tokens, prompt, logits in zip(rows, prompt_lengths, ours, strict=True):
        theirs = logits_after(model, {"input_ids": torch.tensor([tokens[:prompt]])}, tokens[prompt:])
        torch.testing.assert_close(logits, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("path", ["cpu", "any device"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, path, monkeypatch):
    family, changes = VARIANTS[variant]
    model, _ = tiny.text_model(family, **changes)
    if path != "cpu":
        monkeypatch.setattr(attention, "reads_in_place", lambda *_: False)
    assert_matches(model, LlamaDecoder(model.model, model.lm_head, pack=path == "cpu"))


def test_filler_tokens_change_nothing():
    model, _ = tiny.text_model()
    assert_matches(model, LlamaDecoder(model.model, model.lm_head, pack=True), pad_to=96)


def test_bfloat16_stays_within_its_rounding():
    model = tiny.text_model()[0].to(torch.bfloat16)
    assert_matches(model, LlamaDecoder(model.model, model.lm_head, pack=False), tolerance=0.5)


def test_unpacked_fused_weights_are_held_once():
    model, _ = tiny.text_model()
    LlamaDecoder(model.model, model.lm_head, pack=False)
    mlp = model.model.layers[0].mlp
    assert mlp.gate_proj.weight.untyped_storage().data_ptr() == mlp.up_proj.weight.untyped_storage().data_ptr()
