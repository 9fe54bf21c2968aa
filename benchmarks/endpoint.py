"""What `--endpoint` reaches against a server that only waits, and a job through our engine beside a real server."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import click
import pyarrow as pa
import pyarrow.parquet as pq
from timed_run import timed_run
from workloads import flags_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

# vLLM stays on loopback and reports to nobody. On a CPU it would otherwise leave a core unused.
VLLM = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
VLLM |= {
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--rows", default=20_000, show_default=True)
@click.option("--seconds", default=2.0, show_default=True, help="That the server takes for each request.")
def waiting(rows: int, seconds: float) -> None:
    """One worker, with the default of 512 requests at once. The time includes its rise to that."""
    from support.chat_server import ChatServer

    with tempfile.TemporaryDirectory() as folder, ChatServer(seconds) as server:
        pq.write_table(pa.table({"prompt": [f"Row {n}. " * 40 for n in range(rows)]}), f"{folder}/a.parquet")
        run = timed_run(
            [f"--input={folder}/a.parquet", f"--output={folder}/out", "--model=a", f"--endpoint={server.url}"]
        )
    speed = run.end["counts"]["ok"] / run.end["generation_s"]
    figures = {"most_open": server.peak, "rows_per_second": round(speed, 1), "peak_mb": run.peak_bytes // 10**6}
    click.echo(json.dumps(figures | {"share_of_possible": round(speed * seconds / 512, 3)}))


@main.command()
@click.option("--pictures", default=2000, show_default=True)
@click.option("--workers", default=8, show_default=True)
def shares(pictures: int, workers: int) -> None:
    """How `--workers` divides a folder, where each answer takes 2 s and a worker has 16 under way."""
    from support.chat_server import ChatServer
    from support.media import picture

    with tempfile.TemporaryDirectory() as folder, ChatServer(2) as server:
        Path(folder, "in").mkdir()
        for number in range(pictures):
            picture(number).save(f"{folder}/in/{number}.png")
        flags = [f"--input={folder}/in", f"--output={folder}/out", "--model=a", f"--endpoint={server.url}"]
        run = timed_run([*flags, "--prompt=Look", f"--workers={workers}", "--endpoint-concurrency=16"])
    rows: Counter[int] = Counter()
    for event in (event for event in run.events if event["event"] == "shard_end"):
        rows[event["worker"]] += event["rows"]
    click.echo(
        json.dumps(
            {"rows": sorted(rows.values()), "largest_over_mean": round(max(rows.values()) * workers / pictures, 3)}
        )
    )


@main.command()
@click.argument("shard", type=click.Path(exists=True))
@click.option(
    "--serve", required=True, metavar="COMMAND", help="Such as 'ENV/bin/vllm serve'. It gets the model and --port."
)
@click.option("--dtype", default="float32", show_default=True, help="For both.")
@click.option("--runs", default=3, show_default=True)
def against(shard: str, serve: str, dtype: str, runs: int) -> None:
    """A SHARD from make_shard.py. The server starts anew for each run, so that it has no prompt in its cache."""
    from support.programs import free_ports

    settings = json.loads(pq.read_schema(shard).metadata[b"workload"])
    flags, ends, texts = [*flags_of(settings), f"--input={shard}"], {"engine": [], "server": []}, {}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(runs):
            ends["engine"].append(timed_run([*flags, f"--dtype={dtype}", f"--output={folder}/engine-{turn}"]).end)
            url = f"http://127.0.0.1:{(port := free_ports(1)[0])}"
            command = [*shlex.split(serve), settings["model"], "--host=127.0.0.1", f"--port={port}", f"--dtype={dtype}"]
            with subprocess.Popen(command, stdout=sys.stderr, env=VLLM | os.environ) as server:
                try:
                    while not _is_up(url):
                        if server.poll() is not None:
                            raise click.ClickException(f"the server exited {server.returncode} before it was ready")
                        time.sleep(1)
                    ends["server"].append(
                        timed_run([*flags, f"--endpoint={url}/v1", f"--output={folder}/server-{turn}"]).end
                    )
                finally:
                    server.terminate()
        texts = {name: pq.read_table(f"{folder}/{name}-0")["generated_text"].to_pylist() for name in ends}
    seconds = {name: [end["generation_s"] for end in own] for name, own in ends.items()}
    figures = {
        "seconds": seconds,
        "completion_tokens": {name: own[0]["completion_tokens"] for name, own in ends.items()},
    }
    figures["same_answers"] = f"{sum(map(str.__eq__, *texts.values()))}/{len(texts['engine'])}"
    click.echo(
        json.dumps(
            figures
            | {
                "speed_over_server": round(
                    statistics.median(seconds["server"]) / statistics.median(seconds["engine"]), 2
                )
            }
        )
    )


def _is_up(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False


if __name__ == "__main__":
    main()
