"""`transformers serve`, on loopback."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from support.programs import free_ports


@contextmanager
def serving(model, port=None):
    """Gives its URL."""
    port = port or free_ports(1)[0]
    flags = [model, "--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("transformers"), "serve", *flags], stdout=sys.stderr
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            assert server.poll() is None
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
