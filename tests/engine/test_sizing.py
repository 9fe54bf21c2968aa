import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardgen.engine.sizing import rows_that_fit, size_cache
from shardgen.models.decoder import CacheSpec

KIB, MIB, GIB = 2**10, 2**20, 2**30
QWEN_27B = CacheSpec(32, (None,), (32 * 64 * KIB,), 148 * MIB)
GEMMA_31B = CacheSpec(32, (1024, None), (32 * 800 * KIB, 32 * 80 * KIB))

specs = st.builds(
    lambda windows, sizes, slot: CacheSpec(32, windows, sizes[: len(windows)], slot),
    st.sampled_from([(None,), (512,), (40, None), (1024, None)]),
    st.tuples(st.integers(1, 10**6), st.integers(1, 10**6)),
    st.sampled_from([0, 1000, 10**7]),
)
lengths = st.lists(st.integers(1, 2000), min_size=1, max_size=5)


@given(specs, st.integers(10**9, 10**11), st.integers(1, 2048), st.integers(2000, 300_000), lengths)
def test_the_cache_keeps_to_its_memory_and_holds_the_longest_row(spec, memory, max_rows, context, lengths):
    rows, pages = size = size_cache(spec, memory, max_rows, context, np.array(lengths), max(lengths))
    used = (rows + spec.prefix_slots(rows) + 1) * spec.slot_bytes + np.dot(np.add(pages, 1), spec.page_bytes)
    assert used <= memory and 1 <= rows <= max_rows and spec.holds(size, max(lengths))
    assert rows_that_fit(spec, size, np.array(lengths)) > rows - 1
    # Memory is left over only when the last pool could not use more.
    assert memory - used < spec.page_bytes[-1] or pages[-1] * 32 >= rows * min(context, spec.windows[-1] or context)


def rows_of(spec, memory, tokens):
    return size_cache(spec, memory, 1024, 262144, np.array([tokens])).rows


def test_qwen_27b_on_an_h200_trades_slots_against_pages():
    assert [rows_of(QWEN_27B, 70 * GIB, tokens) for tokens in (256, 1024, 16384)] == [411, 322, 60]


def test_gemma_31b_on_an_h200_divides_its_pools_by_the_rows_lengths():
    # Short rows cost 880 KiB a token. Long ones hold only a window of the sliding pool: without that, 4 would fit.
    assert [rows_of(GEMMA_31B, 72 * GIB, tokens) for tokens in (512, 16384)] == [167, 35]
