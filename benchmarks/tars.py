"""Times reading WebDataset tars on one core, and compares a job's peak memory at ten times the tars.

Reading is all that a job does to a sample before it decodes the picture. The files are in the page cache.
"""

import io
import json
import os
import random
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import click
from PIL import Image
from timed_run import timed_run

SAMPLE_BYTES = 100_000


def write_tar(path: Path, number: int, samples: int) -> None:
    rng = random.Random(number)
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).save(small := io.BytesIO(), "JPEG")
    with tarfile.open(path, "w") as archive:
        for key in (f"{number:05}{index:04}" for index in range(samples)):
            # Bytes after the end marker give it a photograph's size, and leave it quick to decode.
            members = {"jpg": small.getvalue() + rng.randbytes(SAMPLE_BYTES - small.tell()), "txt": key.encode()}
            members["json"] = json.dumps({"key": key, "url": f"https://example.com/{key}", "width": 64}).encode()
            for field, data in members.items():
                header = tarfile.TarInfo(f"{key}.{field}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))


def reading_speed(paths: list[Path]) -> dict[str, int]:
    from shardgen import JobSpec
    from shardgen.inputs.columns import Columns
    from shardgen.inputs.files import inspect_file
    from shardgen.inputs.hashing import RowHash
    from shardgen.inputs.rows import rows_in
    from shardgen.outputs.schema import input_columns, unify_schema
    from shardgen.stores.location import Stores

    columns = Columns.of(dict(JobSpec(input="in", output="out", model="any", prompt_template="{txt}")))
    options, rows, started = columns.read_options(None), 0, time.perf_counter()
    locations = [Stores().at(str(path)) for path in paths]
    files = [inspect_file(location, location.stat(), location.name, options) for location in locations]
    schema, digest = unify_schema(files, columns), RowHash()
    for file in files:
        for first, batch in file.batches():
            digest.add(batch)
            input_columns(batch, first, file, columns, schema)
            rows += sum(len(row.media) for row in rows_in(batch, range(len(batch)), file, columns))
    return {"samples": rows, "samples_per_second": round(rows / (time.perf_counter() - started))}


@click.command(help=__doc__)
@click.option("--tars", default=2, show_default=True, help="In the smaller job.")
@click.option("--samples", default=1000, show_default=True, help="In each tar.")
def main(tars: int, samples: int) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import tiny

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number:05}.tar") for number in range(10 * tars)]
        for number, path in enumerate(paths):
            write_tar(path, number, samples)
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        click.echo(json.dumps(reading_speed(paths)))
        os.sched_setaffinity(0, cores)
        flags = [f"--model={tiny.save(Path(folder, 'model'), *tiny.smolvlm())}", "--prompt-template={txt}"]
        flags += ["--max-new-tokens=1", "--processor-option=do_image_splitting=false"]
        peaks = []
        for count in (tars, 10 * tars):
            run = timed_run([*flags, *(f"--input={path}" for path in paths[:count]), f"--output={folder}/out-{count}"])
            peaks.append(run.peak_bytes)
            click.echo(
                json.dumps({"tars": count, "rows": run.end["rows_generated"], "peak_mb": run.peak_bytes // 10**6})
            )
        click.echo(json.dumps({"memory_ratio": round(peaks[1] / peaks[0], 2)}))


if __name__ == "__main__":
    main()
