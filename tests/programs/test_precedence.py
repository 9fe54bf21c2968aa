"""Which setting wins: the job's, the ask's, the row's or a retry's."""

import pytest

from shardgen.errors import InvalidRowError
from shardgen.programs.precedence import resolve
from shardgen.types.params import GenerationParams

JOB = GenerationParams(max_new_tokens=10, temperature=1, top_k=5, top_logprobs=2)


@pytest.mark.parametrize(
    ("ask", "row", "retry", "limit", "required"),
    [
        (None, None, 0, 10, 10),
        (4, None, 0, 4, 4),
        (None, 20, 0, 20, 20),
        (4, 20, 0, 4, 4),
        (30, 2, 0, 2, 2),
        (None, None, 40, 40, 10),
        (4, None, 40, 40, 4),
        (50, None, 40, 50, 50),
        (None, 2, 40, 2, 2),
        (4, 2, 40, 2, 2),
        (4, 20, 40, 20, 4),
    ],
)
def test_token_limits(ask, row, retry, limit, required):
    params = resolve(JOB, *({"max_new_tokens": own} if own else {} for own in (ask, row)), retry_limit=retry)
    assert (params.max_new_tokens, params.required_tokens) == (limit, required)


@pytest.mark.parametrize(
    ("ask", "options", "overridden", "expected"),
    [
        ({}, {}, (), {"top_k": 5, "logprobs_top": 2}),
        ({"top_k": 6}, {}, (), {"top_k": 6, "temperature": 1}),
        ({"top_k": 6}, {"top_k": 7}, (), {"top_k": 7}),
        ({}, {"top_k": 7, "presence_penalty": 1}, ["top_k"], {"top_k": 5, "presence_penalty": 1}),
        ({}, {"logprobs": False}, (), {"logprobs_top": None}),
        ({"json_schema": {"type": "string"}}, {"response_format": {"type": "text"}}, (), {"constraint": None}),
        ({}, {"structured_outputs": {"regex": "a+"}}, (), {"constraint": ("regex", '"a+"'), "strips": False}),
        ({}, {"is_completion": True}, (), {"raw": True, "strips": False}),
    ],
)
def test_other_settings(ask, options, overridden, expected):
    params = resolve(JOB, ask, options, overridden)
    assert {name: getattr(params, name) for name in expected} == expected


def test_a_rows_bad_option_is_that_rows_fault():
    with pytest.raises(InvalidRowError, match=r"frequency_penalty.*from -2 to 2"):
        resolve(JOB, options={"frequency_penalty": 3})
