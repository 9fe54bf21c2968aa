"""A broken head is still lossless. So its logits are held against a plain forward pass, and a trained one must hit."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from shardgen import Generator
from shardgen.engine.pacing import StepCost
from shardgen.errors import BadJobError
from shardgen.models.families import build_decoder
from shardgen.models.loading import LoadedModel, ModelName, load_model, load_mtp
from shardgen.models.mtp import Mtp
from support import mtp, tiny
from support.families import FAMILIES, Oracle, largest_difference, mixed_rows, run_engine, sharing_rows
from support.gpu import call_again
from support.jobs import write_shard
from support.oracle import logits_after

pytestmark = pytest.mark.usefixtures("windows_fill", "the_device_lags")

DEPTH = 3
SYMBOLS = "abcdefg"


@torch.inference_mode()
def plain_drafts(model, head, inputs, generated):
    """The logits for each token of a draft. The last of `generated` has not been through the model."""
    seen, backbone = {}, model.get_decoder()
    with backbone.register_forward_hook(lambda _, __, named, out: seen.update(named, out=out[0]), with_kwargs=True):
        logits_after(model, inputs, generated)
    embeddings, previous, drafts = seen["inputs_embeds"][:, 1:], seen["out"][:, :-1], []
    positions = torch.arange(seen["out"].shape[1]) if seen["position_ids"] is None else seen["position_ids"][-3:]
    positions = positions.expand(3, 1, -1)[..., 1:]
    for _ in range(DEPTH):
        hidden = head(model, embeddings, previous, positions)[:, -1:]
        drafts.append(model.lm_head(hidden)[0, 0])
        embeddings = torch.cat([embeddings, backbone.embed_tokens(drafts[-1].argmax().view(1, 1))], 1)
        previous, positions = torch.cat([previous, hidden], 1), torch.cat([positions, positions[..., -1:] + 1], -1)
    return drafts


@pytest.mark.parametrize(("family", "shares", "captured"), [("qwen3.5", False, True), ("qwen3.5 moe", True, False)])
def test_draft_logits_match_a_plain_forward_pass(family, shares, captured, tmp_path):
    model, processor = FAMILIES[family]()
    folder = mtp.save(tmp_path, model, processor, head := mtp.PlainHead(model))
    loaded = load_model(ModelName(folder), [torch.device("cpu")], torch.float32).model
    decoder, seen, checked = build_decoder(loaded, assistant=load_mtp(LoadedModel(loaded, None))), [], set()
    scores = decoder.assistant.scores
    decoder.assistant.scores = lambda batch: seen.append(scores(batch)) or seen[-1]
    rows = [(inputs, min(limit, 7)) for inputs, limit in (sharing_rows if shares else mixed_rows)(processor)]

    class Checking(Oracle):
        def propose(self, sequences, decodes_of):
            seen.clear()
            decoder.draft(decodes_of(sequences), DEPTH)
            for number, row in enumerate(sequences):
                expected = plain_drafts(model, head, rows[row.key][0], list(row.output.tokens))
                on_the_page = 32 - (row.length - 2) % 32
                for ours, theirs in list(zip(seen, expected, strict=True))[:on_the_page]:
                    torch.testing.assert_close(ours[number], theirs, atol=2e-4, rtol=0)
                checked.add((row.key, bool(row.reused_tokens)))
            return super().propose(sequences, decodes_of)

    capture = (lambda: decoder.capture_graphs(call_again)) if captured else lambda: None
    answers = run_engine(decoder, rows, 150, drafter=Checking(), after_allocating=capture, budget=50)
    assert largest_difference(model, rows, answers) < 1e-4
    assert any("pixel_values" in rows[key][0] for key, _ in checked) and any(reused for _, reused in checked) == shares


def sequences(rows, length):
    """Each symbol follows from the one two before it, which the head is told of only by the hidden state."""
    numbers = list(torch.randint(len(SYMBOLS), (2, rows)))
    while len(numbers) < length:
        numbers.append((numbers[-2] + 1) % len(SYMBOLS))
    return torch.stack(numbers, 1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, processor = tiny.qwen3_5(
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], initializer_range=0.05
    )
    model, tokenizer = tiny.randomised(transformers.AutoModelForCausalLM, model.config.text_config), processor.tokenizer
    head, symbols = mtp.PlainHead(model), torch.tensor(tokenizer.encode(SYMBOLS))
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 5e-3)
    for _ in range(120):
        tokens = symbols[sequences(16, 16)]
        hidden = model.model(tokens).last_hidden_state
        loss = F.cross_entropy(model.lm_head(hidden[:, 1:-1]).mT, tokens[:, 2:])
        for ahead in (1, 2):
            positions = torch.arange(ahead, 16).expand(3, len(tokens), -1)
            hidden = head(model, model.model.embed_tokens(tokens[:, ahead:]), hidden[:, :-1], positions)
            loss += F.cross_entropy(model.lm_head(hidden[:, :-1]).mT, tokens[:, ahead + 1 :])
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    return mtp.save(tmp_path_factory.mktemp("trained"), model, tokenizer, head)


def test_a_trained_heads_drafts_are_accepted_and_change_no_answer(trained, job, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCost, "best_count", lambda self, rows, chances, *_: len(chances))  # whatever they cost
    torch.manual_seed(1)
    write_shard(tmp_path / "in/a.parquet", prompt=["".join(SYMBOLS[n] for n in row) for row in sequences(20, 4)])

    def run(output, **settings):
        outcome = job(model=trained, output=tmp_path / output, raw=True, max_new_tokens=12, **settings)
        return outcome.column("generated_text"), outcome.end["accepted_tokens"] / max(1, outcome.end["drafted_tokens"])

    (expected, _), (texts, share) = run("plain"), run("drafted", drafter="mtp", draft_tokens=2)
    assert texts == expected and share > 0.75
    assert run("sampled", temperature=3.0)[0] == run("both", temperature=3.0, drafter="mtp")[0] != expected
    remember = Mtp.remember
    monkeypatch.setattr(Mtp, "remember", lambda self, slots, hidden: remember(self, slots, hidden.roll(1, 0)))
    texts, share = run("wrong state", drafter="mtp", draft_tokens=2)
    assert texts == expected and share < 0.4


def test_a_loaded_model_gets_the_head_of_its_checkpoint(trained):
    model, tokenizer = (
        one.from_pretrained(trained) for one in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    assert Generator(model, tokenizer, drafter="mtp", raw=True, max_new_tokens=4).generate(["abcd"])[0].generated_text
    with pytest.raises(BadJobError, match="was not loaded from one"):
        Generator(*tiny.qwen3_5(), drafter="mtp")


def test_the_head_may_lie_in_a_file_of_its_own(trained, tmp_path):
    tensors = load_file(f"{trained}/model.safetensors")
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name].clone() for name in files if files[name] == file}, tmp_path / file)
    shutil.copytree(trained, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    head = load_mtp(load_model(ModelName(str(tmp_path)), [torch.device("cpu")], torch.float32))
    assert head.fc.weight.equal(tensors["mtp.fc.weight"])


@pytest.mark.parametrize(("family", "cause"), [("qwen3.5", "mtp.* tensors, and it has none"), ("llama", "is a llama")])
def test_a_checkpoint_without_a_head_exits_2(job, tmp_path, family, cause):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    outcome = job(model=tiny.save(tmp_path / "model", *FAMILIES[family]()), drafter="mtp")
    assert outcome.code == 2 and cause in outcome.end["error"]
