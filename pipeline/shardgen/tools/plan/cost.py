"""What a job would cost, as a range: from a trial on a GPU, or else from the model's shapes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shardgen.errors import BadJobError, counted
from shardgen.inputs.readers.parquet import read_batches
from shardgen.monitoring.archive import read_archive
from shardgen.outputs.folder import OutputFolder

# Real kernels take up to this many times the roofline's time. docs/development/benchmarks.md has the evidence.
SLOWDOWN = 3.0
PADDED_SLOWDOWN = 6  # over the continuous engine, as measured on a CPU
# Without a trial, answers are taken to fill from this share of their token limit to all of it.
SHORT_ANSWERS = 0.25
READ_FILES = 64

Interval = tuple[float, float]


class Gpu(NamedTuple):
    """Its speeds are the shares of the maker's that the simulated H200 has: 90% and 69%."""

    name: str
    gib: float
    terabytes_a_second: float = 4.3
    teraflops: float = 680  # in bfloat16. In FP8 it is twice that
    has_fp8: bool = True

    @property
    def bytes(self) -> int:
        return int(self.gib * 2**30)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("H200", 139.8),
        Gpu("H100", 79.2, 3.0),
        Gpu("B200", 178.4, 6.9, 1550),
        Gpu("A100", 79.2, 1.83, 215, has_fp8=False),
        Gpu("A100-40", 39.5, 1.4, 215, has_fp8=False),
        Gpu("L40S", 44.4, 0.77, 250),
        Gpu("L4", 22.0, 0.27, 83),
    )
}


class Scale(NamedTuple):
    """What `--rows`, `--gpus` and `--gpu-price` say."""

    rows: int | None = None
    gpus: int | None = None
    price: float | None = None


@dataclass(frozen=True)
class Cost:
    rows: int
    gpus: int
    gpu_hours: Interval
    hours: Interval
    dollars: Interval | None
    basis: str

    @classmethod
    def of(cls, rows: int, row_seconds: Interval, scale: Scale, basis: str) -> "Cost":
        def times(factor: float) -> Interval:
            low, high = (float(f"{rows * seconds / 3600 * factor:.4g}") for seconds in row_seconds)
            return low, high

        gpus = scale.gpus or 1
        return cls(rows, gpus, times(1), times(1 / gpus), None if scale.price is None else times(scale.price), basis)


def gpu_named(text: str) -> Gpu:
    if text.upper() in GPUS:
        return GPUS[text.upper()]
    with suppress(ValueError):
        if 0 < (gib := float(text)) < 10**5:
            return Gpu(f"{gib:g} GiB GPU", gib)
    raise BadJobError(f"--gpu must be one of {', '.join(GPUS)}, or the GPU's memory in GiB, not {text!r}")


def trial_device(trial: OutputFolder) -> str | None:
    """The name of the GPU that its latest run had, if any."""
    checks = sorted(read_archive(trial, ["kernel_check"]), key=lambda event: str(event["utc"]))
    return checks[-1].get("device_name") if checks else None


def trial_mean(trial: OutputFolder, column: str) -> float | None:
    """Of a count of tokens, over the rows that have any."""
    with suppress(BadJobError):
        batches = (rows for file in trial.results()[:READ_FILES] for _, rows in read_batches(*file, [column]))
        if counts := [count for rows in batches for count in rows[0].to_pylist() if count]:
            return float(sum(counts) / len(counts))
    return None


def simulated(
    row_seconds: Callable[[float], float], gpu: Gpu, rows_read: int, output_share: float | None, is_padded: bool
) -> tuple[Interval, str]:
    """A row's seconds, and what they rest on. `row_seconds` gives the roofline's, for a share of the token limit."""
    slowdown = SLOWDOWN * (PADDED_SLOWDOWN if is_padded else 1)
    answers = "as long as the trial's" if output_share else f"of {SHORT_ANSWERS:.0%} to 100% of the token limit"
    speed = "" if gpu.name in GPUS else " with the speed of an H200"
    basis = (
        f"an estimate from the model's shapes and {counted(rows_read, 'sampled row')}, on a simulated {gpu.name}"
        f"{speed}, at 1 to {slowdown:g} times the least time that its "
        f"bandwidth and arithmetic allow, with answers {answers}. It leaves out start-up, and any wait for input"
    )
    return (row_seconds(output_share or SHORT_ANSWERS), slowdown * row_seconds(output_share or 1)), basis
