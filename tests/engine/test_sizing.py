from hypothesis import given
from hypothesis import strategies as st

from shardgen.engine.sizing import size_cache
from shardgen.models.decoder import CacheSpec

KIB, MIB, GIB = 2**10, 2**20, 2**30

specs = st.builds(
    lambda windows, sizes, slot: CacheSpec(32, windows, sizes[: len(windows)], slot),
    st.sampled_from([(None,), (512,), (40, None), (1024, None)]),
    st.tuples(st.integers(1, 10**6), st.integers(1, 10**6)),
    st.sampled_from([0, 1000, 10**7]),
)


@given(specs, st.integers(10**8, 10**11), st.none() | st.integers(1, 2048), st.integers(64, 300_000))
def test_the_cache_keeps_to_its_memory_and_to_the_batch_size(spec, memory, batch_size, context):
    rows, pages = size_cache(spec, memory, batch_size, 512, context)
    used = (rows + spec.prefix_slots(rows) + 1) * spec.slot_bytes + sum(
        (n + 1) * size for n, size in zip(pages, spec.page_bytes, strict=True)
    )
    assert used <= memory and 1 <= rows <= (batch_size or 512) and all(pages)
    # Memory is left over only when the last pool could not use more.
    assert memory - used < spec.page_bytes[-1] or pages[-1] * 32 >= rows * min(context, spec.windows[-1] or context)


def test_qwen_27b_on_an_h200_trades_slots_against_pages():
    spec = CacheSpec(32, (None,), (32 * 64 * KIB,), 148 * MIB)
    rows, (pages,) = size_cache(spec, 70 * GIB, None, 512, 262144)
    assert 300 < rows < 400 and pages * 32 / rows > 1000
    assert size_cache(spec, 70 * GIB, 2048, 512, 262144).rows < 400


def test_gemma_31b_on_an_h200_holds_long_rows_by_their_windows():
    spec = CacheSpec(32, (1024, None), (32 * 800 * KIB, 32 * 80 * KIB))
    _, (sliding, full) = size_cache(spec, 64 * GIB, None, 512, 262144)
    assert min(sliding // 33, full * 32 // 4096) >= 55  # rows of 4,096 tokens; without freeing, 18 would fit
