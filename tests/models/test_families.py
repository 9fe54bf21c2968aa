"""Each decoder's logits against transformers' own, one row at a time, in float32.

Rows of text, pictures and video share the engine three at a time, so they join and leave, and reuse pages and slots.
"""

from copy import copy, deepcopy
from dataclasses import replace

import pytest
import torch

from shardgen import Generator, Request
from shardgen.engine import prefixes
from shardgen.kernels import packer
from shardgen.kernels.layers import DeltaLayer
from shardgen.kernels.packer import Packer
from shardgen.kernels.portable import Kernels
from shardgen.models.backend import Backend
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.families import build_decoder, choose_backend
from shardgen.models.vision.gemma4 import Gemma4Vision
from shardgen.models.vision.qwen3_vl import Qwen3VLVision
from shardgen.models.vision.sound import Sounds
from support import families, tiny
from support.families import FAMILIES, Oracle, largest_difference, mixed_rows, prepared, run_engine, sharing_rows
from support.media import picture
from support.oracle import chat_inputs

pytestmark = pytest.mark.usefixtures("windows_fill", "the_device_lags")

TOLERANCE = 1e-4
MAIN_FAMILIES = ["smolvlm", "qwen3.5", "gemma4 E4B", "gemma4 31B"]
OTHER_TOWERS = ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "llava", "internvl"]


def difference(family, backend=None, sabotage=lambda decoder: None, **settings):
    model, processor = FAMILIES[family]()
    hears = getattr(model.config, "audio_config", None) is not None
    rows, decoder = mixed_rows(processor, hears=hears), build_decoder(model, backend)
    sabotage(decoder)
    return largest_difference(model, rows, run_engine(decoder, rows, **settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match(family):
    assert difference(family) < TOLERANCE


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, *OTHER_TOWERS, "mistral", "gemma4 E2B with sound", "qwen3_asr"])
@pytest.mark.parametrize("budget", [23, 90])
def test_logits_match_when_prompts_are_cut_into_chunks(family, budget):
    assert difference(family, budget=budget) < TOLERANCE


def test_a_two_way_picture_is_never_cut_and_passes_the_budget_only_alone():
    model, processor = FAMILIES["gemma4 31B"]()
    decoder, steps = build_decoder(model), []
    forward = decoder.forward
    decoder.forward = lambda step: steps.append(step) or forward(step)
    run_engine(decoder, mixed_rows(processor), budget=23)
    large = [step for step in steps if sum(len(chunk.tokens) for chunk in step.chunks) > 23]
    assert large and all(
        not step.decodes and len(set(step.chunks[0].tokens)) == len(step.chunks) == 1 for step in large
    )


def test_a_padded_tile_keeps_its_mask():
    model, processor = tiny.smolvlm()
    inputs = mixed_rows(processor)[6][0]
    inputs["pixel_attention_mask"][0, 1, 16:] = False
    assert largest_difference(model, [(inputs, 2)], run_engine(build_decoder(model), [(inputs, 2)])) < TOLERANCE


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_logits_match_on_the_path_for_any_device(family):
    backend = Backend(Kernels(), pack=False)
    assert difference(family, backend) < TOLERANCE


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_logits_match_when_rows_are_preempted_for_lack_of_pages(family, monkeypatch):
    monkeypatch.setattr(prefixes, "MIN_TOKENS", 9999)
    model, processor = FAMILIES[family]()
    rows, decoder, prompts = [(inputs, 70) for inputs, _ in mixed_rows(processor)[6:8] * 2], build_decoder(model), []
    forward = decoder.forward
    decoder.forward = lambda step: prompts.extend(chunk for chunk in step.chunks if not chunk.start) or forward(step)
    pages = sum(sorted(inputs["input_ids"].shape[1] // 32 + 2 for inputs, _ in rows)[-2:])
    assert largest_difference(model, rows, run_engine(decoder, rows, pages=pages)) < TOLERANCE
    assert len(prompts) > len(rows)


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "mistral", "qwen3.5 ending in a delta layer"])
def test_rejected_drafts_leave_no_trace_in_later_logits(family):
    drafter = Oracle()
    assert difference(family, drafter=drafter) < TOLERANCE and drafter.accepted == {"none", "some", "all"}


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "llama", "mistral"])
@pytest.mark.parametrize(
    ("hard", "in_torch"),
    [(False, False), (False, True), (True, False)],
    ids=["roomy", "no compiler", "evicting, halving and drafting"],
)
def test_rows_that_share_prefixes_and_pictures_keep_their_own_logits(family, hard, in_torch, monkeypatch):
    monkeypatch.setattr(packer, "MIN_SAVED_PAGES", 4)
    model, processor = FAMILIES[family]()
    backend = Backend(Kernels(in_place_attention=True), pack=True) if in_torch else None
    rows, decoder, batches = sharing_rows(processor), build_decoder(model, backend), []
    hidden = decoder.text_model.hidden

    def watched(batch):
        batches.append(batch)
        output = hidden(batch)
        if hard and len(batch.newest.slots) > 1 and len(batches) % 5 == 0:
            raise torch.OutOfMemoryError("injected")
        return output

    decoder.text_model.hidden = watched
    longest = max(inputs["input_ids"].shape[1] for inputs, _ in rows)
    settings = {"pages": longest // 32 + 6, "drafter": Oracle()} if hard else {"pages": 150}
    assert largest_difference(model, rows, run_engine(decoder, rows, batch_size=6, **settings)) < TOLERANCE
    assert any(any(batch.prompts.past_lengths) for batch in batches if batch.prompts)
    if not hard:
        assert any(batch.prompts and batch.decodes for batch in batches) or len(rows) == 6
        assert any(batch.newest.shared.any() for batch in batches) or family == "mistral"


@pytest.mark.parametrize("family", OTHER_TOWERS)
def test_the_other_towers_share_prefixes_and_pictures(family):
    model, processor = FAMILIES[family]()
    rows, decoder, encoded = sharing_rows(processor), build_decoder(model), []
    if hasattr(processor, "video_processor"):  # the same frames, at two speeds
        frames = [picture(seed, (64, 96)) for seed in range(4)]
        rows += [(chat_inputs(processor, "and then " * 5 + text, frames=frames), 3) for text in "abc"]
        rows[-1][0].get("second_per_grid_ts", torch.ones(1)).mul_(3)
    encode = decoder.vision.encode
    decoder.vision.encode = lambda inputs: encoded.extend(inputs) or encode(inputs)
    assert largest_difference(model, rows, run_engine(decoder, rows, batch_size=6, pages=150)) < TOLERANCE
    with_media = [request for inputs, _ in rows if (request := prepared(inputs)).media]
    assert len(encoded) <= sum(len(decoder.vision.split(request)) for request in with_media) - 2


def test_a_tower_that_is_new_to_us_runs_only_if_the_canary_passes(caplog):
    request, (model, processor) = Request("a", image=picture(1)), tiny.llava()
    assert Generator(model, processor).engine == "continuous"

    def scale_text(module, arguments, named):  # as a model does that changes more than its placeholders
        named["inputs_embeds"] = named["inputs_embeds"] * 3

    def move_positions(module, arguments, named):
        named["position_ids"] = torch.arange(named["inputs_embeds"].shape[1])[None] + 1

    for hook, reason in (
        (scale_text, "differ from the model's own"),
        (move_positions, "more than embeddings: position_ids"),
    ):
        with model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True):
            generator = Generator(model, processor, max_new_tokens=1)
            assert generator.engine == "padded" and reason in caplog.text and generator.generate([request])[0].token_ids


def test_the_comparison_sees_pictures_that_are_taken_for_one(monkeypatch):
    monkeypatch.setattr(families, "digest_of", lambda tensors: bytes(16))
    model, processor = tiny.smolvlm()
    rows = sharing_rows(processor)
    assert largest_difference(model, rows, run_engine(build_decoder(model), rows, pages=150)) > 0.1


def test_the_comparison_sees_a_buffered_update_that_is_lost(monkeypatch):
    step = Kernels.delta_step

    def late(kernels, convolved, a, b, layer, decodes):
        (other := copy(layer)).write_interval += 1
        return step(kernels, convolved, a, b, other, decodes)

    monkeypatch.setattr(Kernels, "delta_step", late)
    assert 0.1 < difference("qwen3.5") < torch.inf


def test_decoding_writes_the_state_once_in_twelve_steps_and_moves_under_three_fifths_of_the_bytes():
    model, processor = FAMILIES["qwen3.5"]()
    decoder, states = build_decoder(model), []
    forward, layer = decoder.forward, decoder.text_model.delta_layers[0]
    decoder.forward = lambda step: (forward(step), states.append(layer.state[0].clone()))[0]
    run_engine(decoder, [(chat_inputs(processor, "a"), 40)], batch_size=1)
    assert [step for step in range(1, 40) if not states[step].equal(states[step - 1])] == [13, 25, 37]
    nine_b = DeltaLayer(16, 128, 32, 128, torch.empty(8192, 4).bfloat16(), torch.empty(32), torch.empty(32))
    assert 0.5 < nine_b.decode_bytes / (2 * (32 * 128 * 128 * 4 + 8192 * 4 * 2)) < 0.6


def test_a_step_that_fails_halfway_does_not_advance_recurrent_state_twice():
    calls = []

    def sabotage(decoder):
        last = decoder.text_model.layers[-1]

        def mlp(x):
            calls.append(len(x))
            if len(calls) % 7 == 0 and len(x) > 1:
                raise torch.OutOfMemoryError("injected")
            return last.mlp(x)

        decoder.text_model.layers[-1] = last._replace(mlp=mlp)

    assert difference("qwen3.5", sabotage=sabotage) < TOLERANCE and max(calls[6::7]) > 1


def spoil_batches(monkeypatch, spoil):
    pack = Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *arguments: spoil(pack(*arguments)))


def test_the_comparison_sees_rows_sharing_a_slot(monkeypatch):
    step = Kernels.delta_step
    monkeypatch.setattr(Kernels, "delta_step", lambda *some: step(*some[:5], replace(some[5], slots=some[5].slots * 0)))
    assert difference("qwen3.5") > 0.1


def test_the_comparison_sees_state_running_on_into_the_next_prompt(monkeypatch):
    separately = Kernels.delta_prompts

    def as_one(self, channels, a, b, layer, batch):
        separately(self, channels, a, b, layer, batch)
        joined = replace(batch, lengths=[len(channels)], slots=torch.tensor([-1]), pasts=batch.pasts[:1] * 0)
        joined = replace(joined, bounds=batch.bounds[[0, -1]], memo={})
        return separately(self, channels, a, b, layer, joined)

    monkeypatch.setattr(Kernels, "delta_prompts", as_one)
    assert 0.1 < difference("qwen3.5") < torch.inf


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_the_comparison_sees_a_row_reading_anothers_pages(family, monkeypatch):
    def spoil(batch):
        batch.decodes.table_starts.fill_(batch.decodes.table_starts[batch.decodes.places.argmax()])
        return batch

    spoil_batches(monkeypatch, lambda batch: batch if batch.prompts else spoil(batch))
    assert difference(family) > 0.1


@pytest.mark.parametrize(("family", "vision"), [("qwen3.5", Qwen3VLVision), ("gemma4 31B", Gemma4Vision)])
def test_the_comparison_sees_pictures_treated_as_text(family, vision, monkeypatch):
    monkeypatch.setattr(vision, "complete", lambda self, request, media: media)
    assert difference(family) > 0.1


@pytest.mark.parametrize("family", ["gemma4 E4B with sound", "qwen3_asr"])
def test_the_comparison_sees_one_sound_taken_for_another(family, monkeypatch):
    encode = Sounds.encode
    monkeypatch.setattr(Sounds, "encode", lambda self, inputs: [one.flip(0) for one in encode(self, inputs)])
    assert 0.1 < difference(family) < torch.inf


def test_a_vision_pass_keeps_to_its_budget_also_within_one_video():
    model, processor = tiny.qwen3_5()
    requests = [prepared(inputs) for inputs, _ in mixed_rows(processor)[8:9]] * 3
    decoder, passes = build_decoder(model), []
    whole = decoder.embed_media(requests)
    encode = decoder.vision.encode
    decoder.vision.encode = lambda inputs: passes.append(sum(one.patches for one in inputs)) or encode(inputs)
    decoder.vision.budget = 72
    split = decoder.embed_media(requests)
    assert passes == [72, 72]  # each video has two steps of 24 patches
    torch.testing.assert_close([media.embeddings for media in split], [media.embeddings for media in whole])


def test_unpacked_fused_weights_are_held_once():
    model, _ = tiny.text_model()
    build_decoder(model, Backend(Kernels(), pack=False))
    mlp = model.model.layers[0].mlp
    assert mlp.gate_proj.weight.untyped_storage().data_ptr() == mlp.up_proj.weight.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("build", "changes"),
    [
        (tiny.qwen3_5, {"hidden_act": "gelu"}),
        (tiny.gemma4, {"hidden_activation": "relu"}),
        (tiny.gemma4, {"use_bidirectional_attention": "all"}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(build, changes):
    with pytest.raises(UnsupportedModelError, match=next(iter(changes))):
        build_decoder(build(**changes)[0])


@pytest.mark.parametrize("family", ["llama", "gemma4 E4B"])
def test_a_callers_autocast_changes_nothing(family):
    model, processor = FAMILIES[family]()
    rows = mixed_rows(processor)[:4]
    with torch.autocast("cpu"):
        answers = run_engine(build_decoder(model, replace(choose_backend(model), pack=False)), rows)
    assert largest_difference(model, rows, answers) < TOLERANCE


def test_a_float32_tower_does_not_send_a_bfloat16_text_model_to_the_c_kernels():
    model = deepcopy(FAMILIES["qwen3.5"]()[0])
    model.model.language_model.bfloat16(), model.lm_head.bfloat16()
    assert model.dtype == torch.float32 and build_decoder(model).kernel_names["attention"] == "gathered"


def test_rows_decode_while_a_picture_is_encoded_on_another_stream():
    class Event:
        """Its work ends when it has been asked about three times."""

        asked = 0

        def query(self):
            self.asked += 1
            return self.asked > 3

        def wait(self):
            waited.append(self)

    model, processor = FAMILIES["qwen3.5"]()
    decoder, events, waited = build_decoder(model), [], []
    decoder.kernels.launch_beside = lambda work: (work(), events.append(Event()) or events[-1])
    rows = mixed_rows(processor)
    assert largest_difference(model, rows, run_engine(decoder, rows)) < TOLERANCE
    assert set(waited) == set(events) and any(event.asked > 3 for event in events)
