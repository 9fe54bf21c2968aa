"""`--ray`: an actor for each GPU. It supervises an ordinary worker, and the pool polls it for its messages."""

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
from shardgen.executors.pool import WorkerLauncher
from shardgen.executors.supervisor import supervise
from shardgen.inputs.hub import is_hub_name
from shardgen.job.cancellation import SIGNALS, Cancellation
from shardgen.job.context import RunContext, WorkerConfig
from shardgen.job.messages import Channel, ClaimRequest, ExitStatus, LogEvent, Message, Totals
from shardgen.settings import JobSpec
from shardgen.stores.location import URL

POLL_S = 0.25
STOP_WITHIN_S = 7


class Actor:
    """Runs on a Ray node, and supervises one worker there."""

    def __init__(self, spec: JobSpec, worker: WorkerConfig) -> None:
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._grants: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stopping, channel = False, Channel(self._messages.put, self._grants.get)
        run = RunContext(spec, worker, channel.emit, Cancellation(lambda: self._stopping), channel.send, channel.claim)
        threading.Thread(target=self._work, args=[run], daemon=True).start()

    def exchange(self, grants: list[bool], stopping: bool) -> list[Message]:
        """Takes the answers to the worker's claims, and returns its new messages."""
        self._stopping, messages = stopping, []
        for grant in grants:
            self._grants.put(grant)
        with suppress(queue.Empty):
            messages.append(self._messages.get(timeout=POLL_S))
            messages += [self._messages.get() for _ in range(self._messages.qsize())]
        return messages

    def _work(self, run: RunContext) -> None:
        try:
            run.send(supervise(run))
        except Exception as error:
            run.send(ExitStatus(ExitCode.FAULT, describe(error), run.stats.totals()))


class RayCluster:
    """Connects to Ray when a `Pool` asks for its launchers."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._ray = spec, None

    def launchers(self) -> list[WorkerLauncher]:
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
        gpus = 0 if spec.device == "cpu" or spec.endpoint else int(ray.cluster_resources().get("GPU", 0))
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
        return [WorkerLauncher(partial(_work_in_actor, actor, _with_absolute_paths(spec)), -(-count // nodes))] * count

    def close(self) -> None:
        if self._ray:
            self._ray.shutdown()


def _work_in_actor(kind: Any, spec: JobSpec, run: RunContext) -> ExitStatus:
    import ray

    actor, totals = kind.remote(spec, run.worker), run.stats.totals()
    grants: list[bool] = []
    try:
        while True:
            call, grants = actor.exchange.remote(grants, run.cancellation.requested), []
            give_up = time.monotonic() + spec.stall_seconds
            while not ray.wait([call], timeout=POLL_S)[0]:
                if run.cancellation.age > STOP_WITHIN_S:
                    return ExitStatus(ExitCode.STOPPED, "stopped before its actor answered", totals)
                if time.monotonic() > give_up:
                    return ExitStatus(
                        ExitCode.UNFIT_MACHINE, "Ray has no room for its actor, or that does not answer", totals
                    )
            for message in ray.get(call):
                match message:
                    case ExitStatus():
                        return message
                    case ClaimRequest(shard, is_idle):
                        grants.append(run.claim(shard, is_idle))
                    case LogEvent(event, level, fields):
                        run.emit(event, level, **fields)
                    case Totals(values):
                        totals = values
                    case _:
                        run.send(message)
    except ray.exceptions.RayError as error:
        return ExitStatus(ExitCode.FAULT, f"its actor was lost: {describe(error)}", totals)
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
        update=paths | {name: absolute(value) for name, value in folders.items() if value and Path(value).is_dir()}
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
