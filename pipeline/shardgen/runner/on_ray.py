"""`--ray`: an actor for each GPU. It supervises an ordinary worker, and the coordinator polls it for its messages."""

import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardgen.errors import BadJobError, ExitCode, JobError, UnfitMachineError, describe
from shardgen.runner.context import Ending, Run
from shardgen.runner.pool import Crew
from shardgen.runner.stop import SIGNALS, Stop
from shardgen.runner.supervisor import supervise
from shardgen.settings import JobSpec
from shardgen.storage.hub import is_hub_name
from shardgen.stores.location import URL

POLL_S = 0.25
STOP_WITHIN_S = 7


class Actor:
    def __init__(self, spec: JobSpec, run_id: str, interval: float, worker: int, neighbours: int) -> None:
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._grants: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stopping = False
        run = Run(spec, run_id, self._emit, Stop(lambda: self._stopping), interval, worker=worker, claim=self._claim)
        run.neighbours, run.tell_supervisor = neighbours, lambda *message: self._messages.put(message)
        threading.Thread(target=self._work, args=[run], daemon=True).start()

    def exchange(self, grants: list[bool], stopping: bool) -> list[tuple[str, Any]]:
        self._stopping, messages = stopping, []
        for grant in grants:
            self._grants.put(grant)
        with suppress(queue.Empty):
            messages.append(self._messages.get(timeout=POLL_S))
            messages += [self._messages.get() for _ in range(self._messages.qsize())]
        return messages

    def _work(self, run: Run) -> None:
        try:
            self._messages.put(("ending", supervise(run)))
        except Exception as error:
            self._messages.put(("ending", Ending(ExitCode.FAULT, describe(error), run.tally.totals())))

    def _emit(self, event: str, level: str = "info", **fields: Any) -> None:
        self._messages.put(("event", {"event": event, "level": level, **fields}))

    def _claim(self, shard: int) -> bool:
        self._messages.put(("claim", shard))
        return self._grants.get()


class Cluster:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._ray = spec, None

    def crew(self) -> Crew:
        spec = self._spec
        try:
            import ray
        except ImportError:
            raise BadJobError("--ray needs Ray: pip install 'shardgen[ray]'") from None
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            options: dict[str, Any] = {"include_dashboard": False} if spec.ray == "local" else {}
            try:
                with _keeping_signal_handlers():
                    ray.init(spec.ray, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise JobError(f"cannot connect to Ray at {spec.ray}: {describe(error)}") from error
            self._ray = ray
        gpus = 0 if spec.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        nodes = sum(node["Alive"] and node["Resources"].get("CPU", 0) > 0 for node in ray.nodes()) or 1
        # Where GPUs are required, a given number of actors may wait for nodes that are still joining.
        on_gpus = bool(gpus) or spec.device == "cuda"
        count = spec.workers if isinstance(spec.workers, int) else gpus if on_gpus else nodes
        if not count:
            raise UnfitMachineError(
                "device cuda was asked for, but the Ray cluster has no GPU; --workers N waits for N"
            )
        cores = max(1, int(ray.cluster_resources().get("CPU", 0)) // count)
        options = {"num_gpus": 1, "num_cpus": 0} if on_gpus else {"num_cpus": cores, "scheduling_strategy": "SPREAD"}
        actor = ray.remote(Actor).options(**options)
        return Crew([partial(_work_in_actor, actor, _with_absolute_paths(spec))] * count, -(-count // nodes))

    def close(self) -> None:
        if self._ray:
            self._ray.shutdown()


def _work_in_actor(kind: Any, spec: JobSpec, run: Run) -> Ending:
    import ray

    assert run.claim
    actor, totals = kind.remote(spec, run.id, run.progress_interval, run.worker, run.neighbours), run.tally.totals()
    grants: list[bool] = []
    try:
        while True:
            call, grants = actor.exchange.remote(grants, run.stop.requested), []
            give_up = time.monotonic() + spec.stall_seconds
            while not ray.wait([call], timeout=POLL_S)[0]:
                if run.stop.age > STOP_WITHIN_S:
                    return Ending(ExitCode.STOPPED, "stopped before its actor answered", totals)
                if time.monotonic() > give_up:
                    return Ending(
                        ExitCode.UNFIT_MACHINE, "Ray has no room for its actor, or that does not answer", totals
                    )
            for name, content in ray.get(call):
                if name == "ending":
                    return Ending(*content)
                if name == "claim":
                    grants.append(run.claim(content))
                elif name == "event":
                    run.emit(**content)
                elif name == "totals":
                    totals = content
    except ray.exceptions.RayError as error:
        return Ending(ExitCode.FAULT, f"its actor was lost: {describe(error)}", totals)
    finally:
        ray.kill(actor)


def _with_absolute_paths(spec: JobSpec) -> JobSpec:
    """An actor has another working folder."""

    def absolute(text: str) -> str:
        return text if URL.fullmatch(text) or is_hub_name(text) else str(Path(text).expanduser().absolute())

    paths = {"input": tuple(map(absolute, spec.input)), "output": absolute(spec.output)}
    paths["media_root"] = tuple(map(absolute, spec.media_root))
    folders = {name: getattr(spec, name) for name in ("model", "adapter", "drafter")}
    return spec.model_copy(
        update=paths | {name: absolute(own) for name, own in folders.items() if own and Path(own).is_dir()}
    )


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Ray's own would end the process before the workers have saved."""
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items() if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, handler)
