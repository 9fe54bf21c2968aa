"""No content of a row or a file may end the job with anything but a clear error."""

import json
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import RowReader, inspect_file
from shardgen.inputs.hashing import RowHash
from shardgen.inputs.readings import check_file
from shardgen.inputs.repeated_ids import RepeatedIds
from shardgen.inputs.rows import rows_in
from shardgen.inputs.steps import StepGraph
from shardgen.inputs.template import Template
from shardgen.llm.preparation import Preparation
from shardgen.models.loading import LoadedModel
from shardgen.outputs.fingerprint import settings_used
from shardgen.outputs.schema import input_columns, unify_schema
from shardgen.programs.driver import drive
from shardgen.programs.ordering import by_media
from shardgen.programs.precedence import Precedence
from shardgen.programs.steps import StepProgram
from shardgen.settings import JobSpec
from shardgen.stores.location import Stores
from shardgen.tools.plan.dry_run import DryRun
from shardgen.types.answer import verdict_of
from shardgen.types.fields import as_flag
from support import tiny
from support.jobs import write_shard

quick = settings(max_examples=150, suppress_health_check=list(HealthCheck))
COLUMNS = "id prompt messages system image images video videos max_new_tokens note custom_id url body"
KEYS = (
    "role content type text image video url bytes path tool_calls function arguments nframes video_start index input "
)
KEYS += "instructions prompt messages max_tokens image_url"
# No value names a host that could be allowed, or a bucket.
AWKWARD = ["[" * 1000, '{"a":' * 1000, "[]", "{}", "[NaN]", "\ud800", "\0", "user", "system", "text", "image", "video"]
AWKWARD += ["<image>", "http://[", "http://a:b/", "file://", "~nobody/a", "data:video/jpeg;base64,,", "/v1/completions"]
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text('a1:, [{"é', max_size=5)
    | st.sampled_from(AWKWARD)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)
parts = st.builds(
    dict.__or__,
    st.fixed_dictionaries({"type": st.sampled_from(["text", "image", "video"])}),
    st.dictionaries(st.sampled_from(KEYS.split()), values, max_size=3),
)
chats = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.lists(parts, max_size=2)}), max_size=2)
bodies = st.dictionaries(st.sampled_from(["prompt", "messages", "input", "instructions", "max_tokens"]), values | chats)
rows = st.dictionaries(st.sampled_from(COLUMNS.split()), values | chats, max_size=5) | st.fixed_dictionaries(
    {"custom_id": scalars, "url": st.sampled_from(["/v1/completions", "/v1/responses"]), "body": bodies}
)


@pytest.fixture(scope="module")
def read_all(tmp_path_factory):
    """Takes a file through all that a job does to a row before the model. Returns the number of rows."""
    folder, stores, loaded = tmp_path_factory.mktemp("fuzz"), Stores(), LoadedModel(*tiny.qwen3_5())
    spec = JobSpec(input="in", output="out", model="any", media_placeholders=True)
    preparation, program = (
        Preparation(loaded, spec, stores),
        StepProgram(StepGraph(dict(spec)), Precedence(spec), takes_media=True),
    )

    def read(name, content, template=None):
        (folder / name).write_bytes(content)
        columns, location = Columns.of(dict(spec) | {"prompt_template": template}), stores.at(str(folder / name))
        file = inspect_file(location, location.stat(), name, columns.read_options(None))
        schema, repeats, items = unify_schema([file], columns), RepeatedIds(), []
        with suppress(BadJobError):
            check_file(file, columns, as_flag)
        for first, batch in RowReader().read(file, 0, file.rows):
            RowHash().add(batch)
            repeats.add(input_columns(batch, first, file, columns, schema)[0])
            items += rows_in(batch, range(len(batch)), file, columns, first)
        repeats.find()
        for row in items:
            settings_used(row)
        finished = list(drive(DryRun(preparation, len), program, by_media(items)))
        for one in finished:
            (verdict_of(one.answers).error or "").encode()
        assert len(finished) == file.rows
        return file.rows

    return read


@quick
@given(st.lists(rows, max_size=4), st.sampled_from([None, "{note?} {prompt}"]))
@example([{"image": "[" * 1000}], None)
def test_any_json_row_gets_a_result(read_all, lines, template):
    text = "".join(json.dumps(line) + "\n" for line in [{"prompt": "a"}, *lines])
    assert read_all("a.jsonl", text.encode(), template) == 1 + len(lines)


@pytest.mark.parametrize("depth", [150, 900, 990, 5000])
def test_deeply_nested_lines(read_all, depth):
    lines = [f'{{"prompt": "a", "{name}": {"[" * depth}{"]" * depth}}}' for name in COLUMNS.split()]
    assert read_all("a.jsonl", "\n".join(['{"prompt": "a"}', *lines]).encode(), "{note?}a") == 1 + len(lines)


PIECES = [
    b"prompt",
    b"image",
    b"id",
    b",",
    b";",
    b"\t",
    b'"',
    b"\n",
    b"\r",
    b"a",
    b"\xff",
    b"\xe9",
    b"\0",
    b"sep=",
    b"{",
    b"[",
]
PIECES += [b"\xef\xbb\xbf", b"\xff\xfe", b" ", b"}", b":"]


@quick
@given(st.sampled_from(["a.csv", "a.tsv", "a.txt", "a.jsonl"]), st.lists(st.sampled_from(PIECES), max_size=25))
def test_any_text_file_is_read_or_refused_as_a_whole(read_all, name, pieces):
    try:
        read_all(name, b"".join(pieces))
    except BadJobError as error:
        assert name in str(error)


@quick
@given(st.text("{}?a ", max_size=12))
def test_any_template_is_filled_or_refused(text):
    with suppress(BadJobError):
        template = Template(text)
        schema = pa.schema(dict.fromkeys(template.columns, pa.string()))
        assert template.fill(dict.fromkeys(template.columns, "{x}"), schema).count("{x}") == len(template._slots)


def test_values_that_python_cannot_hold_cost_no_other_row(job, tmp_path):
    far = pa.array([0, 0, 2**62], pa.int64()).view(pa.timestamp("ms"))
    write_shard(tmp_path / "in/a.parquet", id=far, when=far, image=[None, "[" * 1000, None])
    outcome = job(prompt_template="On {when}", temperature=1, max_failed=1)
    assert outcome.code == 0 and outcome.column("status")[1:] == ["invalid"] * 2
