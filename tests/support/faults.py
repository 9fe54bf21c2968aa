"""Faults for a real process, put into the libraries below shardgen through `sitecustomize`.

A picture of POISON_SIZE or a prompt with POISON_TEXT sets the fault off.
"""

import ctypes
import os
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path

POISON_SIZE = (33, 31)
POISON_TEXT, POISON_TOKEN = "~~~", 93
WORKERS = ("shardgen.executors.child", "shardgen.llm.media_processes")


def environment(folder, fault):
    assert all(map(find_spec, WORKERS)), "a module has moved, so no fault would be injected"
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site/faults.py").write_text(Path(__file__).read_text())
    (folder / "site/sitecustomize.py").write_text(f"import faults; faults.install({fault!r})")
    return {"PYTHONPATH": str(folder / "site")}


def segfault():
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    ctypes.PyDLL(None).sleep(3600)  # native, and with the interpreter's lock held


def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def exhaust_container():
    """As under cgroup v2: memory runs away, and then every process is killed."""
    full = Path(__file__).with_name("full")
    full.touch()
    time.sleep(1)
    full.unlink()
    os.killpg(0, signal.SIGKILL)


def stuck():
    """One native operation that no signal ends."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    Path(__file__).with_name("stuck").touch()
    time.sleep(3600)


def install(fault):
    place, _, name = fault.partition(" ")
    if name == "exhaust_container":
        import psutil

        real = psutil.virtual_memory
        psutil.virtual_memory = lambda: (
            real()._replace(available=1) if Path(__file__).with_name("full").exists() else real()
        )
    if not any(name in argument for name in WORKERS for argument in sys.orig_argv):
        return
    if place == "noise":
        os.write(1, b"noise\n")
    elif place == "load":
        globals()[name]()
    elif place == "decoder":
        from PIL import Image

        real_open = Image.open

        def open_image(*arguments, **options):
            image = real_open(*arguments, **options)
            return globals()[name]() if image.size == POISON_SIZE else image

        Image.open = open_image
    elif place == "page":
        from PIL.TiffImagePlugin import TiffImageFile

        real_load = TiffImageFile.load
        TiffImageFile.load = lambda image: globals()[name]() if image.size == POISON_SIZE else real_load(image)
    else:
        import torch

        real_embedding = torch.embedding

        def embedding(weight, tokens, *more):
            if place == "slow":
                time.sleep(float(name))
            elif tokens.numel() > 12 and (tokens.flatten().unfold(0, 3, 1) == POISON_TOKEN).all(1).any():
                globals()[name]()
            return real_embedding(weight, tokens, *more)

        torch.embedding = embedding
