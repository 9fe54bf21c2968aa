import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from shardgen import JobSpec
from shardgen.cli.main import main
from shardgen.executors import launch
from shardgen.settings import GROUPS

REQUIRED = ["--input", "in", "--output", "out", "--model", "m"]
JOB_FILES = sorted(Path(__file__).parents[2].glob("jobs/*.toml"))


@pytest.fixture
def spec_of(monkeypatch, tmp_path):
    """The settings that a command line comes to, or its error message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def parse(*arguments, file=None, **env):
        specs = []
        monkeypatch.setattr(launch, "run_job", lambda spec, **_: specs.append(spec))
        if file is not None:
            Path("job.toml").write_bytes(file.encode() if isinstance(file, str) else file)
        result = CliRunner().invoke(main, ["run", *["job.toml"] * (file is not None), *arguments], env=env)
        assert result.exit_code == (0 if specs else 2), result.output
        return specs[0] if specs else result.stderr

    return parse


def test_flags_beat_variables_which_beat_the_file(spec_of):
    file = "limit = 1\nbatch_size = 1\nmax_new_tokens = 1\nstrict = true\ntoken_ids = true"
    env = {"SHARDGEN_BATCH_SIZE": "2", "SHARDGEN_MAX_NEW_TOKENS": "2", "SHARDGEN_TOKEN_IDS": "false"}
    spec = spec_of(*REQUIRED, "--max-new-tokens", "3", "--no-strict", file=file, **env)
    assert (spec.limit, spec.batch_size, spec.max_new_tokens, spec.strict, spec.token_ids) == (1, 2, 3, False, False)


def test_repeatable_settings(spec_of):
    file = "output = 'o'\nmodel = 'm'\ninput = 'one'\n[processor_option]\na = 1\nb = 1"
    assert spec_of(file=file).input == ("one",)
    assert spec_of(file=file, SHARDGEN_INPUT="[ab] c/*").input == ("[ab] c/*",)
    assert spec_of(file=file, SHARDGEN_INPUT='["a", "b"]').input == ("a", "b")
    assert spec_of("--input", "a", "--input", "b", file=file).input == ("a", "b")
    flags = ["--processor-option", 'size={"x": 1}', "--processor-option", "word=plain"]
    options = spec_of(*flags, file=file, SHARDGEN_PROCESSOR_OPTION="b=false").processor_option
    assert options == {"a": 1, "b": False, "size": {"x": 1}, "word": "plain"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_job_files_as_windows_saves_them(spec_of, encoding):
    assert spec_of(*REQUIRED, file='prompt = "caf\xe9 {x}"\r\n'.encode(encoding)).prompt == "caf\xe9 {x}"


@pytest.mark.parametrize(
    ("arguments", "sources", "message"),
    [
        (["--batch-size", "0"], {}, "batch_size (--batch-size) must be a whole number from 1 to 2048, not '0'"),
        (["--max-failed", "50"], {}, "a number from 0 to 1"),
        (["--max-padding-ratio", "nan"], {}, "a number from 1 up"),
        (["--limit", "ten"], {}, "a whole number from 1 up"),
        (["--engine", "fast"], {}, "'auto', 'continuous' or 'padded'"),
        (["--device", "gpu"], {}, "auto, cpu, cuda, cuda:N or cuda:all"),
        (["--prompt", " "], {}, "must not be blank"),
        (["--prompt", "caf\udce9"], {}, "prompt (--prompt)"),
        (["--system", "caf\udce9"], {}, "system (--system)"),
        (["--processor-option", "size"], {}, "KEY=VALUE"),
        (["--fixed-batch-size", "9", "--batch-size", "8"], {}, "from 1 to batch_size (8)"),
        (["--fixed-batch-size", "8", "--pad-batch-power2"], {}, "choose one"),
        (["missing.toml"], {}, "cannot read job file missing.toml"),
        ([], {"file": "batch_size = true"}, "whole number"),
        ([], {"file": "max_tokens = 5"}, "unknown setting max_tokens; did you mean max_new_tokens?"),
        ([], {"file": "prompt = unquoted"}, "not valid TOML"),
        ([], {"file": b'prompt = "\xe9"'}, "save it as UTF-8"),
        ([], {"SHARDGEN_BATCHSIZE": "2"}, "did you mean SHARDGEN_BATCH_SIZE?"),
    ],
)
def test_bad_settings_are_named_with_what_is_allowed(spec_of, arguments, sources, message):
    assert message in spec_of(*REQUIRED, *arguments, **sources)


def test_all_missing_settings_are_named_at_once(spec_of):
    assert spec_of().count("is required") == 3


def test_variables_that_kubernetes_adds_are_no_settings(spec_of):
    assert spec_of(*REQUIRED, SHARDGEN_PORT="tcp://a", SHARDGEN_SERVICE_HOST="a") == spec_of(*REQUIRED)


def test_a_refused_job_still_ends_with_a_prefixed_event():
    result = CliRunner().invoke(main, ["run", "--log-prefix", "JOB "])
    assert result.stdout.startswith("JOB {") and json.loads(result.stdout[4:])["exit_code"] == result.exit_code == 2


@pytest.mark.parametrize("path", JOB_FILES, ids=lambda path: path.name)
def test_the_shipped_job_files_are_valid(spec_of, path):
    assert isinstance(spec_of(str(path), "--input", "in", "--output", "out"), JobSpec)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "shardgen", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "transformers", "pyarrow", "numpy", "av"}


def test_check_names_each_missing_piece():
    result = CliRunner().invoke(main, ["check", "--json", "--device", "cpu"])
    report = json.loads(result.stdout)
    assert result.exit_code == 3 and not report["ready"] and report["versions"]["transformers"]
    assert len(report["checks"]) == 4 and all(check["fix"] for check in report["checks"])
    assert CliRunner().invoke(main, ["check", "--device", "cpu"]).stdout.count("MISSING") == 4


def test_help_is_grouped_and_whole():
    assert sorted(name for title in GROUPS for name in JobSpec.in_group(title)) == sorted(JobSpec.model_fields)
    text = CliRunner().invoke(main, ["run", "--help"]).stdout
    assert re.findall(r"^  (--[\w-]+)", text, re.M)[:5] == [
        "--input",
        "--output",
        "--model",
        "--prompt",
        "--max-new-tokens",
    ]
    assert all(f"\n{title}:\n" in text for title in GROUPS) and "shardgen run --input" in text.split("Example:")[1]
    assert "..." not in CliRunner().invoke(main, ["--help"], terminal_width=78).stdout.split("Commands:")[1]
