"""Every variant that has a decoder, and a run of the real engine that keeps all of its logits."""

import hashlib
import random
from dataclasses import replace
from functools import partial

import torch
import transformers

from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.pacing import StepCost
from shardgen.engine.planner import Limits
from shardgen.engine.sampling import logprobs
from shardgen.engine.sizing import CacheSizer
from shardgen.models.decoder import CacheSize
from shardgen.types.prepared import PreparedRequest
from support import tiny
from support.media import picture, tones
from support.oracle import chat_inputs, logits_after


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, "factor": 4.0, **more}}


def text_only(build):
    model, processor = build()
    return tiny.randomised(transformers.AutoModelForCausalLM, model.config.text_config), processor.tokenizer


LLAMA_3_ROPE = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
FAMILIES = {
    "llama": tiny.text_model,
    "llama with biases": partial(tiny.text_model, attention_bias=True, mlp_bias=True, num_key_value_heads=4),
    "llama, tied, with an unused window": partial(tiny.text_model, tie_word_embeddings=True, sliding_window=8),
    "llama with linear rope and gelu": partial(tiny.text_model, hidden_act="gelu_pytorch_tanh", **rope("linear")),
    "llama 3": partial(tiny.text_model, **LLAMA_3_ROPE),
    "mistral": partial(tiny.text_model, "mistral", sliding_window=20),
    "qwen2 with yarn": partial(tiny.text_model, "qwen2", **rope("yarn", original_max_position_embeddings=256)),
    "qwen2 with a window": partial(
        tiny.text_model, "qwen2", use_sliding_window=True, sliding_window=33, max_window_layers=1
    ),
    "qwen3": partial(tiny.text_model, "qwen3", head_dim=24),
    "qwen3 moe": partial(tiny.text_model, "qwen3_moe", **tiny.EXPERTS, norm_topk_prob=True, sliding_window=8),
    **{kind: partial(tiny.qwen_vl, kind) for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    "qwen3_vl with deepstack into its last layer": partial(tiny.qwen_vl, num_hidden_layers=2),
    "llava": tiny.llava,
    "llava with clip": partial(tiny.llava, "clip_vision_model"),
    "internvl": tiny.internvl,
    "smolvlm": tiny.smolvlm,
    "idefics3": partial(tiny.smolvlm, idefics3=True),
    "qwen3.5": tiny.qwen3_5,
    "qwen3.5 moe": partial(tiny.qwen3_5, moe=True),
    "qwen3.5 ending in a delta layer": partial(tiny.qwen3_5, layer_types=["full_attention", "linear_attention"] * 2),
    "qwen3.5 text": partial(text_only, tiny.qwen3_5),
    **{f"gemma4 {size}": partial(tiny.gemma4, size) for size in tiny.GEMMA_4},
    **{f"gemma4 {size} with sound": partial(tiny.gemma4, size, hears=True) for size in ("E2B", "E4B")},
    "qwen3_asr": tiny.qwen3_asr,
    "gemma4 text": partial(text_only, tiny.gemma4),
}


def prepared(inputs, max_new_tokens=3, key=0):
    media = {name: tensor for name, tensor in inputs.items() if name not in ("input_ids", "attention_mask")}
    per_token = {name: media.pop(name) for name in list(media) if name.endswith("token_type_ids")}
    return PreparedRequest(key, inputs["input_ids"][0].tolist(), max_new_tokens, media, per_token)


def mixed_rows(processor, longest_output=70, hears=False):
    """Inputs and output lengths. Prompts end on both sides of page borders, and outputs outlast sliding windows."""
    torch.manual_seed(1)
    outputs = {1: longest_output, 2: 3, 31: 5, 32: 2, 33: longest_output // 2, 130: 4}
    rows = [({"input_ids": torch.randint(256, (1, length))}, output) for length, output in outputs.items()]
    if hears:
        rows += [(chat_inputs(processor, "hear", sounds=[tones(s, s)]), 4) for s in (0.3, 5.17, 2)]
    if hears and hasattr(processor, "image_processor"):
        rows.append((chat_inputs(processor, "all", [picture(5)], sounds=[tones(1, 1.3), tones(2, 0.4)]), 5))
    if hasattr(processor, "image_processor"):
        frames = [picture(seed, (64, 96)) for seed in range(4)]
        rows += [
            (chat_inputs(processor, "one", [picture(1, (150, 100))]), longest_output * 2 // 3),
            (chat_inputs(processor, "two", [picture(2), picture(3, (70, 160))]), 4),
        ]
    if hasattr(processor, "video_processor"):
        rows.append((chat_inputs(processor, "clip", frames=frames), 6))
        if "pixel_values" not in processor.video_processor.model_input_names:
            rows.append((chat_inputs(processor, "both", [picture(4)], frames[:2]), 3))
    return rows


def digest_of(tensors):
    """GPU machines may lack the hash that jobs use."""
    return hashlib.md5(b"".join(tensor.float().numpy().tobytes() for tensor in tensors)).digest()


def sharing_rows(processor):
    """A tree of prefixes, longer than the windows. Where the model takes pictures, two stand behind one prompt."""
    start, more = "Worked examples come first. " * 6, "And then a second block of them. " * 2
    texts = [start + ending for ending in ("a", "bb", "c" * 45, more + "d", more + "ee", more + "f")]
    rows = [(chat_inputs(processor, text), 3 + 9 * (n % 3)) for n, text in enumerate(texts)]
    if hasattr(processor, "tokenizer"):
        asked = [([1, 2], "what?"), ([3, 2], "what?"), ([1, 2], "where?"), ([1, 3], "what?"), ([1, 2], "why?")]
        rows += [
            (chat_inputs(processor, text, [picture(seed, (150, 100)) for seed in seeds]), 5) for seeds, text in asked
        ]
    return rows


def drawn(key, place):
    return random.Random(f"{key} {place}").randrange(256)


class Oracle:
    """A drafter that knows the `drawn` tokens, and spoils its drafts at random places."""

    def __init__(self, truth=lambda row, place: drawn(row.key, place), most=4):
        self.cost, self.accepted, self._truth, self._most, self._rng = StepCost(1), set(), truth, most, random.Random(0)

    def propose(self, rows, decodes_of):
        places = [
            range(len(row.output.tokens), len(row.output.tokens) + self._rng.randint(0, self._most)) for row in rows
        ]
        return [
            [self._truth(row, n) ^ (self._rng.random() < 0.25) for n in own]
            for row, own in zip(rows, places, strict=True)
        ]

    def learn(self, row, draft, run):
        if draft and run:
            self.accepted.add("none" if len(run) == 1 else "all" if len(run) > len(draft) else "some")

    def retire(self, row):
        pass


def run_engine(
    decoder, rows, pages=40, batch_size=3, after_allocating=lambda: None, drafter=None, budget=1000, **limits
):
    """Each row's tokens and logits. The tokens are drawn at random, as a random model would repeat itself."""
    decoder.expect_drafts(4 if drafter else 0)
    decoder.allocate(size := CacheSize(batch_size, (pages,) * len(decoder.spec.windows)))
    for kv in decoder.text_model.kv_layers:
        kv.keys[:-1] = kv.values[:-1] = torch.nan
    for layer in decoder.text_model.delta_layers:
        for cache in layer.caches.values():
            cache[:-1] = torch.nan
    after_allocating()
    logits = [{} for _ in rows]  # by place in the output; those after a wrong guess are replaced later

    def sampler(outputs, drafts, lines):
        places = [
            (output.key, len(output.tokens) + ahead)
            for output, draft in zip(outputs, drafts or [()] * len(outputs), strict=True)
            for ahead in range(len(draft) + 1)
        ]
        for (key, place), line in zip(places, lines, strict=True):
            logits[key][place] = line
        return torch.tensor([drawn(*place) for place in places], dtype=torch.int32, device=lines.device)

    bounds, sizer = Limits(batch_size, budget, 1000, **limits), CacheSizer(decoder.spec, size)
    engine = ContinuousEngine(
        decoder,
        sizer,
        bounds,
        lambda *_, **__: None,
        lambda _: None,
        sampler,
        logprobs,
        drafter,
    )
    sizer.note_output, sizer._mean_output = lambda tokens: None, 0  # so that pages do run out
    requests = [prepared(inputs, output, key) for key, (inputs, output) in enumerate(rows)]
    engine.add(
        [replace(own, placeholders=engine.placeholders(own, digest_of)) if own.media else own for own in requests]
    )
    tokens = {}
    while engine.busy:
        for completion in engine.step():
            assert completion.failure is None, completion.failure
            tokens[completion.key] = completion.tokens
    return [(tokens[key], torch.stack(list(own.values()))) for key, own in enumerate(logits)]


def pairs_with_oracle(model, rows, answers):
    return [
        (ours, logits_after(model, inputs, tokens[:-1]))
        for (inputs, _), (tokens, ours) in zip(rows, answers, strict=True)
    ]


def largest_difference(model, rows, answers):
    """From transformers' one-row logits. NaN counts as infinite."""
    differences = [(ours - theirs).abs().max() for ours, theirs in pairs_with_oracle(model, rows, answers)]
    return float(torch.stack(differences).nan_to_num(torch.inf).max())
