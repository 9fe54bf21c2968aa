import datetime
import decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgen.inputs.hashing import RowHash

MEDIA = pa.struct({"bytes": pa.binary(), "path": pa.string()})
TEXT = st.none() | st.text("ab", max_size=2)
COLUMNS = [
    (pa.string(), TEXT),
    (pa.string_view(), TEXT),
    (pa.dictionary(pa.int8(), pa.string()), TEXT),
    (pa.bool_(), st.booleans()),
    (pa.int16(), st.integers(0, 2)),
    (pa.decimal128(5, 1), st.sampled_from([decimal.Decimal("1.5"), decimal.Decimal("0.0")])),
    (pa.date32(), st.sampled_from([datetime.date(1970, 1, 1), datetime.date(2020, 1, 1)])),
    (pa.list_(pa.string()), st.lists(TEXT, max_size=2)),
    (pa.list_(pa.int8(), 2), st.lists(st.integers(0, 1), min_size=2, max_size=2)),
    (pa.map_(pa.string(), pa.string()), st.lists(st.tuples(st.just("k"), TEXT), max_size=2)),
    (
        pa.large_list(MEDIA),
        st.lists(st.none() | st.fixed_dictionaries({"bytes": st.binary(max_size=1), "path": TEXT}), max_size=2),
    ),
]


def digest(array, step=100):
    rows, batch = RowHash(), pa.record_batch({"x": array})
    for start in range(0, len(batch), step):
        rows.add(batch.slice(start, step))
    return rows.digest()


@pytest.mark.parametrize(("kind", "values"), COLUMNS, ids=[str(kind) for kind, _ in COLUMNS])
@given(data=st.data(), step=st.integers(1, 3))
def test_digests_are_equal_exactly_when_the_rows_are_however_they_are_batched(kind, values, data, step):
    one, other = (data.draw(st.lists(st.none() | values, max_size=4)) for _ in range(2))
    assert digest(pa.array(one, kind)) == digest(pa.array(one, kind), step)
    assert (digest(pa.array(one, kind)) == digest(pa.array(other, kind))) == (one == other)


def test_encodings_do_not_count():
    assert len({digest(pa.array(["a", None], kind)) for kind, _ in COLUMNS[:3]}) == 1
