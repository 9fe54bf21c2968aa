"""Times a job whose pictures are URLs, with and without downloads that hang.

    python benchmarks/urls.py [--rows 20000]

A server on loopback answers after 200 ms. 30% of the links are dead, and in the second run 1% never answer. The model
is tiny and gives one token, so the downloads set the pace. All download flags are at their defaults.
"""

import argparse
import asyncio
import io
import json
import multiprocessing
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from aiohttp import web
from PIL import Image

LATENCY_S, DEAD_SHARE, HANGING_SHARE = 0.2, 0.3, 0.01


def serve(listener):
    Image.effect_mandelbrot((256, 256), (-2, -1, 1, 1), 50).convert("RGB").save(file := io.BytesIO(), "JPEG")

    async def answer(request):
        kind, number = request.match_info["kind"], request.match_info["number"]
        await asyncio.sleep(3600 if kind == "hang" else LATENCY_S)
        # Bytes after the end marker make each file another.
        return web.Response(status=404) if kind == "dead" else web.Response(body=file.getvalue() + number.encode())

    application = web.Application()
    application.router.add_get("/{kind}/{number}.jpg", answer)
    web.run_app(application, sock=listener, print=None, shutdown_timeout=0, handler_cancellation=True)


def timed_job(folder, host, rows, hanging_share):
    """The clock stops when every row that does not hang has its result, which leaves the last timeouts out."""
    from shardgen import JobSpec, run_job
    from shardgen.executors import launch

    draws = random.Random(0)
    shares = [draws.random() for _ in range(rows)]
    kinds = ["dead" if share < DEAD_SHARE else "hang" if share >= 1 - hanging_share else "live" for share in shares]
    urls = [f"http://{host}/{kind}/{number}.jpg" for number, kind in enumerate(kinds)]
    prompts = [f"Picture {number}" for number in range(rows)]  # so that no answer is reused
    pq.write_table(pa.table({"prompt": prompts, "image": urls}), table := folder / f"{hanging_share}.parquet")
    times, answered, launch.LOG_PROGRESS_S = {}, [0], 0.1

    def watch(event):
        if event["event"] == "progress":
            answered[0] += event["new_rows"] - event["new_failed"]
        times.setdefault("live" if answered[0] == kinds.count("live") else event["event"], time.perf_counter())

    settings = {"model": folder / "model", "max_new_tokens": 1, "processor_option": {"do_image_splitting": False}}
    output = folder / f"out-{hanging_share}"
    assert run_job(JobSpec(input=table, output=output, allow_host=host, **settings), on_event=watch) == 0
    ended, statuses = time.perf_counter(), pq.read_table(output)["status"].to_pylist()
    assert [status != "invalid" for status in statuses] == [kind == "live" for kind in kinds]
    seconds = times["live"] - times["shard_start"]
    return {
        "hanging": kinds.count("hang"),
        "rows_per_second": round((rows - kinds.count("hang")) / seconds, 1),
        "live_rows_per_second": round(kinds.count("live") / seconds, 1),
        "last_timeout_s": round(ended - times["live"], 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    rows, listener = parser.parse_args().rows, socket.create_server(("127.0.0.1", 0), backlog=1024)
    server = multiprocessing.Process(target=serve, args=[listener], daemon=True)
    server.start()
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import tiny

    with tempfile.TemporaryDirectory() as folder:
        tiny.save(Path(folder, "model"), *tiny.smolvlm())
        host, runs = f"127.0.0.1:{listener.getsockname()[1]}", []
        for share in (0, HANGING_SHARE):
            runs.append(timed_job(Path(folder), host, rows, share))
            print(json.dumps(runs[-1]), flush=True)
    print(json.dumps({"speed_kept": round(runs[1]["live_rows_per_second"] / runs[0]["live_rows_per_second"], 3)}))
    server.kill()


if __name__ == "__main__":
    main()
