import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner

from shardgen.cli.main import main
from support import tiny
from support.jobs import prompts, write_shard
from support.media import encoded, picture

pytestmark = pytest.mark.usefixtures("windows_fill")


def invoke(tmp_path, model, *arguments):
    limit = [] if "--max-new-tokens" in arguments else ["--max-new-tokens", 6]
    arguments = ["plan", "--input", tmp_path / "in", "--model", model, *limit, *arguments]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def plan(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


@pytest.mark.parametrize("make", [tiny.smolvlm, tiny.qwen3_5, tiny.gemma4])
def test_it_foretells_the_run_without_the_weights(job, tmp_path, make):
    model, processor = make()
    folder = tiny.save(tmp_path / "model", model, processor)
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    images = [{"bytes": encoded(picture(n)), "path": None} for n in range(3)] + [None] * 9
    images += [{"bytes": None, "path": name} for name in ("gone 1.png", "gone too.png")]
    write_shard(tmp_path / "in/a.parquet", id=[1] * 14, prompt=prompts(14), image=images)
    made = plan(tmp_path, tmp_path / "bare", "--batch-size", 4, "--engine", "padded", "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()

    outcome = job(model=folder, batch_size=4, engine="padded")
    lengths, groups = [n for n in outcome.column("prompt_tokens") if n], outcome.events.named("generation_end")
    assert (made["rows"], made["shards"], made["sampled"], made["repeated_ids"]) == (14, 1, False, 13)
    assert [[example["row"] for example in cause["examples"]] for cause in made["bad_row_causes"]] == [[12, 13]]
    assert sum(bin["tokens"] for bin in made["histogram"]) == sum(lengths)
    assert 0 < sum(bin["visual_tokens"] for bin in made["histogram"]) < sum(lengths[:3])
    assert made["groups"]["count"] == len(groups)
    assert made["groups"]["padded_tokens"] == sum(group["batch_size"] * group["input_width"] for group in groups)
    assert made["memory"]["weights_bytes"] == 2 * sum(parameter.numel() for parameter in model.parameters())
    assert "continuous engine" in invoke(tmp_path, tmp_path / "bare").stdout


def test_memory_counts_fp8_where_the_gpu_has_it_and_a_drafters_needs(tmp_path):
    folder = tiny.save(tmp_path / "model", *tiny.qwen3_5())
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    flags = [], ["--quantize=fp8"], ["--quantize=fp8", "--gpu=A100"], ["--drafter=ngram"], ["--drafter=mtp"]
    plain, fp8, older, ngram, mtp = (plan(tmp_path, folder, *own)["memory"] for own in flags)
    assert fp8["weights_bytes"] < plain["weights_bytes"] == older["weights_bytes"] < mtp["weights_bytes"]
    assert plain["largest_row_bytes"] < min(ngram["largest_row_bytes"], mtp["largest_row_bytes"])


def test_a_sample_reaches_every_part_and_all_reads_everything(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"] * 1500)
    write_shard(tmp_path / "in/b.parquet", prompt=[""] * 500)
    sampled, whole = plan(tmp_path, llama_folder, "--sample", 128), plan(tmp_path, llama_folder, "--all")
    assert [(made["sampled"], made["rows_read"], made["bad_rows"]) for made in (sampled, whole)] == [
        (True, 128, 32),
        (False, 2000, 500),
    ]
    # Keys and values, 2 layers, 2 heads of 16, in bfloat16; 20 prompt tokens and 6 new ones take two pages.
    assert whole["memory"]["largest_row_bytes"] == 2 * 2 * 2 * 16 * 2 * 32 and whole["memory"]["fits"]
    assert "DOES NOT FIT" in invoke(tmp_path, llama_folder, "--gpu", 1, "--sample", 1).stdout


def test_the_cost_is_of_the_rows_that_are_left(job, tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(50))
    output = job(limit=10).output
    for flag, rows in (("--earlier", 50), ("--output", 40)):
        assert plan(tmp_path, llama_folder, flag, output)["cost"]["rows"] == rows
    assert "under 1 GPU-second for 50 rows" in invoke(tmp_path, llama_folder).stdout
    assert "it is a file" in invoke(tmp_path, Path(llama_folder, "config.json")).stderr
    for arguments in (["--earlier", tmp_path], ["--gpu", "big"], ["--prompt-column", "none"]):
        assert invoke(tmp_path, llama_folder, *arguments).exit_code == 2


def test_one_of_a_thing_is_singular(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    assert "1 row in 1 shard, from 1 file\n" in invoke(tmp_path, llama_folder).stdout


def test_it_shows_the_first_request_and_every_warning_of_a_run(job, tmp_path, smolvlm_folder):
    picture().save(tmp_path / "a.png")
    write_shard(tmp_path / "in/a.parquet", URL=["https://example.com/7"] * 2, TEXT=["a cat"] * 2, file=["../a.png"] * 2)
    flags = ["--prompt-template", "Alt: {TEXT}", "--top-k", 3]
    assert "--image-column file" in invoke(tmp_path, smolvlm_folder, *flags).stderr
    forgotten, outcome = (
        plan(tmp_path, smolvlm_folder, *flags, "--ignore-column", "file"),
        job(model=smolvlm_folder, prompt_template=flags[1], top_k=3, ignore_column="file"),
    )
    given = [event["message"] for event in outcome.events if "message" in event and event["event"] != "many_truncated"]
    assert set(given) <= set(forgotten["warnings"]) and any("--top-k" in text for text in given)
    for listing in (forgotten, outcome.events.named("job_start")[0]):
        assert (listing["columns_used"], listing["columns_carried"]) == (["TEXT"], ["URL", "file"])
    assert forgotten["first_request"]["text"] == "<s>user:Alt: a cat<|im_end|>assistant:"
    assert "the model gets no media" in invoke(tmp_path, smolvlm_folder, *flags, "--ignore-column", "file").stdout

    shown = invoke(tmp_path, smolvlm_folder, *flags, "--image-column", "file", "--media-root", tmp_path).stdout
    assert "Media:    image ../a.png" in shown and "<image>x4" in shown and "used: file, TEXT" in shown


def test_the_cost_is_a_range_that_scales_until_a_trial_on_a_gpu_replaces_it(job, tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(20))
    made = partial(plan, tmp_path, llama_folder, "--max-new-tokens", 400)
    plain, scaled = made(), made("--rows", 2 * 10**7, "--gpus", 4, "--gpu-price", 3)["cost"]
    low, high = plain["cost"]["gpu_hours"]
    assert plain["cost"]["dollars"] is None and 0 < 2 * low < high and "estimate" in scaled["basis"]
    for name, factor in (("gpu_hours", 1), ("hours", 1 / 4), ("dollars", 3)):
        assert scaled[name] == pytest.approx([10**6 * factor * low, 10**6 * factor * high], rel=2e-3)
    assert "only 1 of the 4 GPUs" in made("--gpus", 4)["warnings"][0]

    output = job(output=tmp_path / "trial", max_new_tokens=400).output
    after_cpu = made("--earlier", output)
    assert "as long as the trial's" in after_cpu["cost"]["basis"] and after_cpu["cost"]["gpu_hours"][1] < high
    assert "simulated H200" in " ".join(invoke(tmp_path, llama_folder, "--earlier", output).stdout.split())
    speed = json.loads(Path(output, "_shardgen/last-run.json").read_text())["rows_per_second"]
    for path in output.glob("_shardgen/events/*"):
        path.write_text(path.read_text().replace('"device_name":null', '"device_name":"NVIDIA H200"'))
    measured = made("--earlier", output)["cost"]
    assert (
        measured["gpu_hours"] == pytest.approx([20 / speed / 3600] * 2, rel=1e-3) and "NVIDIA H200" in measured["basis"]
    )


def test_the_cost_follows_the_arithmetic_of_prompts_prefixes_samples_and_choices(tmp_path):
    layers, hidden, width = 32, 4096, 14336
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width, "num_key_value_heads": 8}
    transformers.LlamaConfig(vocab_size=259, **sizes).save_pretrained(model := tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(model)

    def row_seconds(shared, *flags):
        write_shard(tmp_path / "in/a.parquet", prompt=["x" * shared + chr(48 + n) * (500 - shared) for n in range(40)])
        return plan(tmp_path, model, "--raw", "--rows", 3600, *flags)["cost"]["gpu_hours"][0]

    weights = layers * (2.5 * hidden**2 + 3 * hidden * width)
    prefill = 501 * (2 * weights + layers * 4 * hidden * 250) / 680e12
    assert row_seconds(0, "--max-new-tokens", 1) == pytest.approx(prefill, rel=0.01)
    assert row_seconds(400, "--choice", "a" * 20) == pytest.approx(
        prefill * (100 + 4 * 20.5 + 400 / 40) / 500, rel=0.03
    )
    one, eight = (row_seconds(0, "--max-new-tokens", 400, "--temperature", 1, "--n", n) - prefill for n in (1, 8))
    assert 4 * one < eight < 8 * one and row_seconds(0, "--gpu", "L40S") > 2 * row_seconds(0)
