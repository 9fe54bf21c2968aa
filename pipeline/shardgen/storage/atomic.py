"""Making a file appear whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path
from typing import IO


def publish(content: IO[bytes], path: Path, scratch: Path) -> None:
    """Durable on return. `scratch` is a folder on the same file system that readers do not look in."""
    temporary = scratch / f"{uuid.uuid4().hex}.tmp"
    try:
        with temporary.open("xb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
