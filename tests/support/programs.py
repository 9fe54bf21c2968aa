"""The outside programs that some tests need. `make tools` and `make test-slow` fetch most, and `.ci/run` the rest."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest


def program(name):
    own = [str(Path(sys.prefix, folder, "bin")) for folder in ("tools", "img2dataset")]
    return shutil.which(name, path=os.pathsep.join([*own, os.environ["PATH"]]))


def needs(*names):
    missing = ", ".join(name for name in names if not program(name))
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}; see docs/development/testing.md")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in sockets]


def ffmpeg(*arguments):
    """The system's own, which is not the one inside PyAV. Returns what it writes."""
    return subprocess.check_output([program("ffmpeg"), "-v", "error", "-nostdin", "-y", *map(str, arguments)])
