"""What preparing pictures costs the engine's thread, which shares the interpreter's lock with the preparing threads.

A stand-in for the engine makes small torch calls on one core, while 16 threads prepare pictures on the others: first
by themselves, and then through the helper processes that a job on a GPU uses.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import click
import torch
from random_models import MODELS, save_without_weights
from workloads import jpegs

from shardgen.kernels.process import tune_process
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.media_processes import HelperConfig, MediaProcesses
from shardgen.media.opening import RowMedia
from shardgen.models.loading import ModelName, load_meta_model
from shardgen.prepare.preparer import ModelInputs, Preparer
from shardgen.programs.precedence import resolve
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.conversation import Conversation, Turn
from shardgen.types.media import MediaRef
from shardgen.types.request import GenerationRequest

SECONDS = 4
PICTURES = 400
PARAMS = resolve(GeneratorSettings())


def launches_a_second() -> float:
    tensor, started, count = torch.zeros(1), time.perf_counter(), 0
    while (now := time.perf_counter()) < started + SECONDS:
        tensor.add_(0)
        while time.perf_counter() < now + 15e-6:
            pass
        count += 1
    return count / SECONDS


def request_of(*parts: str | MediaRef) -> GenerationRequest:
    return GenerationRequest("", Conversation([Turn("user", list(parts))]), PARAMS)


def beside_threads(count: int, prepare: Callable[..., Any], cores: set[int]) -> tuple[float, float]:
    """The engine's launches a second, and the pictures a second."""
    stop, done, pictures = threading.Event(), [], cycle(jpegs(PICTURES))

    def work() -> None:
        os.sched_setaffinity(0, cores)
        while not stop.is_set():
            done.append(
                prepare([request_of(MediaRef("image", next(pictures)), "Describe this image.")], RowMedia())[0].length
            )

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    time.sleep(SECONDS)
    before, launches = len(done), launches_a_second()
    rate = (len(done) - before) / SECONDS
    stop.set()
    for thread in threads:
        thread.join()
    return launches, rate


@click.command(help=__doc__)
@click.option("--model", type=click.Choice(list(MODELS)), default="Qwen3.5-9B", show_default=True)
def main(model: str) -> None:
    tune_process()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        loaded = load_meta_model(ModelName(str(save_without_weights(model, Path(folder)))), torch.bfloat16)
    preparer, pictures = Preparer(loaded, GeneratorSettings(), Stores()), jpegs(PICTURES)
    preparer.prepare(request_of(MediaRef("image", pictures[0]), "Warm up."))
    started = time.perf_counter()
    for number in range(1000):
        preparer.prepare(request_of(f"A row of text alone, number {number}."))
    click.echo(f"a row of text alone takes {time.perf_counter() - started:.2f} ms")
    first, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    setup = HelperConfig(ModelInputs.of(loaded), GeneratorSettings(), PARAMS, 0)
    (processes := MediaProcesses(setup, False, print, InFlightRows())).wait_until_ready()
    os.sched_setaffinity(0, {first})
    alone = launches_a_second()
    click.echo(f"{'preparing in':14}{'pictures/s':>12}{'engine speed':>14}{'ms lost a picture':>19}")
    for count in (1, 16):
        for name, prepare in (("threads", preparer.outcomes), ("processes", processes.outcomes)):
            launches, rate = beside_threads(count, prepare, set(others))
            speed = launches / alone
            click.echo(f"{f'{count} {name}':14}{rate:12.1f}{speed:14.0%}{1000 * (1 - speed) / rate:19.1f}")
    processes.close()


if __name__ == "__main__":
    main()
