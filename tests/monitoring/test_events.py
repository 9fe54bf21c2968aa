import io
import json

import pytest

from shardgen.monitoring.events import EventLog
from shardgen.monitoring.sinks import json_lines
from shardgen.settings import MAX_BATCH_SIZE


def line_of(**fields):
    stream = io.StringIO()
    EventLog([json_lines(stream, "P" * 200)], "run")("test", **fields)
    (line,) = stream.getvalue().splitlines()
    assert len(line.encode()) < 16 * 1024
    return json.loads(line.removeprefix("P" * 200))


@pytest.mark.parametrize(
    "large",
    ["\u2028\n\U0001f600" * 9000, ["path"] * 9000, {"input": ["path"] * 9000}, dict.fromkeys(map(str, range(9000)))],
    ids=type,
)
def test_an_oversized_event_is_cut_to_one_line_of_json(large):
    event = line_of(large=large, small=1)
    assert event["shortened"] and event["small"] == 1 and event["event"] == "test" and event["large"]


def test_the_largest_groups_counts_are_not_cut():
    assert line_of(generated_tokens=[131072] * MAX_BATCH_SIZE)["generated_tokens"] == [131072] * MAX_BATCH_SIZE
