"""What a large media folder costs: listing it, joining its job, and `status`, `export` and `report` when it is done.

The files are links to a few tiny pictures, on a local disk. No model runs: the results are written directly.
"""

import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import click
from PIL import Image
from timed_run import measured

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

WORKERS, LINKS_A_FILE = 8, 50_000
CAPTION = "A small boat lies on a beach at low tide, with a pier behind it and gulls on the sand. " * 2


def write_pictures(folder: Path, files: int, in_a_folder: int) -> None:
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    for number in range(files):
        path = f"{folder}/{number // in_a_folder:05}/{number:09}.png"
        if number % in_a_folder == 0:
            Path(path).parent.mkdir(parents=True)
        if number % LINKS_A_FILE == 0:
            Path(first := path).write_bytes(picture.getvalue())
        else:
            os.link(first, path)


def write_results(settings: dict, share: float) -> None:
    """Finishes that share of the job's shards, as a run would have."""
    from shardgen import JobSpec
    from shardgen.job.cancellation import Cancellation
    from shardgen.job.context import RunContext, WorkerConfig
    from shardgen.job.tasks import Work
    from shardgen.outputs.answers import RowResult
    from shardgen.outputs.folder import OutputFolder
    from shardgen.outputs.listings import latest_listing
    from shardgen.outputs.manifest import shard_name
    from shardgen.outputs.results import FILES, FileMetadata, ResultFileWriter
    from shardgen.outputs.schema import input_columns
    from shardgen.outputs.state import OutputState
    from shardgen.outputs.verification_cache import VerificationCache
    from shardgen.types.answer import Answer, Sample
    from shardgen.types.media import FileRead

    run = RunContext(JobSpec(**settings), WorkerConfig("own"), lambda *_, **__: None, Cancellation())
    output = OutputFolder(run.stores.at(settings["output"]))
    work = Work(run, output, cache := VerificationCache(output), shared=latest_listing(output)[1])
    for task in work.tasks[: round(share * len(work.tasks))]:
        writer = ResultFileWriter(output, work.schema)
        for first, batch in task.file.batches():
            results = []
            for location in map(task.file.location_of, batch["id"].to_pylist()):
                reads = [FileRead("image", location.name, location.stat().stamp, "0" * 32)]
                results.append(RowResult.of({"": Answer([Sample("ok", text=CAPTION + location.name)], reads=reads)}))
            writer.append(input_columns(batch, first, task.file, work.columns, work.schema)[0], results)
        made = (task.shard.source, 0, task.rows, "", task.file.entry.stamp, task.rows, work.record.fingerprint([FILES]))
        metadata = FileMetadata(*made, [FILES], 0, 0, dict(writer.counts))
        writer.publish(output.location / f"{shard_name(task.shard.source, 0)}.parquet", metadata)
        writer.close()
    OutputState.read(output, cache)
    cache.save()


def figures(folder: Path, files: int, in_a_folder: int) -> dict:
    from support.chat_server import ChatServer, refusal

    write_pictures(folder / "in", files, in_a_folder)
    # A worker asks for the model with its trial request. This server refuses that, which ends the worker.
    with ChatServer(fault=lambda text, request: refusal(400)) as server:
        settings = {"input": f"{folder}/in", "output": f"{folder}/out", "model": "any", "prompt": "Describe it."}
        settings["endpoint"] = server.url

        def worker(index: int) -> dict:
            flags = [f"--{name}={value}" for name, value in settings.items()]
            return measured(["run", *flags, f"--worker-count={WORKERS}", f"--worker-index={index}"], code=2)

        found = {"first worker": worker(0)}
        write_results(settings, 0.5)
        (lease := folder / "out/_shardgen/running/peer-0.json").write_text(
            json.dumps({"written": 0, "expires": time.time() + 600})
        )
        found["joining worker"] = sorted((worker(1) for _ in range(3)), key=lambda one: one["seconds"])[1]
        lease.unlink()
        write_results(settings, 1)
    for name, flags in {
        "status": [],
        "export": [f"--to={folder}/all.jsonl"],
        "report": [f"--to={folder}/report.html"],
    }.items():
        found[name] = measured([name, f"{folder}/out", *flags])
    return found


@click.command(help=__doc__)
@click.option(
    "--files", default=100_000, show_default=True, help="In the smaller job. The larger has ten times as many."
)
@click.option("--in-a-folder", default=10**7, show_default=True, help="By default all are in one, which costs most.")
def main(files: int, in_a_folder: int) -> None:
    for count in (files, 10 * files):
        with tempfile.TemporaryDirectory() as folder:
            click.echo(json.dumps({"files": count, **figures(Path(folder), count, in_a_folder)}))


if __name__ == "__main__":
    main()
