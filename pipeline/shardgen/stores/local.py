"""A local or mounted disk."""

import errno
import hashlib
import os
import shutil
import stat
import uuid
from pathlib import Path
from typing import IO

from shardgen.stores.base import Entry, Wanted


class LocalStore:
    def stat(self, url: str) -> Entry:
        path = Path(url)
        return _entry(path.name, path.stat())

    def entries(self, url: str, wanted: Wanted) -> list[Entry]:
        entries = []
        with os.scandir(url) as found:
            for item in found:
                if item.is_dir():
                    entries.append(Entry(item.name, is_folder=True))
                elif wanted(item.name):
                    try:
                        entries.append(_entry(item.name, item.stat()))
                    except FileNotFoundError:  # deleted just now, or a broken link, which must not go unnoticed
                        if item.is_symlink():
                            entries.append(Entry(item.name, is_folder=False))
        return entries

    def read(self, url: str, start: int | None, stop: int | None) -> bytes:
        with Path(url).open("rb") as file:
            file.seek(start or 0)
            return file.read(-1 if stop is None else stop - (start or 0))

    def put(self, url: str, content: IO[bytes], scratch: str, replace: bool) -> None:
        path, temporary = Path(url), Path(scratch, f"{uuid.uuid4().hex}.tmp")
        if not scratch:
            temporary = path.with_name(f".shardgen-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.tmp")
            temporary.unlink(missing_ok=True)
        for folder in (temporary.parent, path.parent):
            _make_folder(folder)
        try:
            with temporary.open("xb") as file:
                shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                temporary.replace(path)
            else:
                _create(temporary, path)
        except FileNotFoundError as error:
            raise OSError(errno.ESTALE, "another worker swept the temporary file away") from error
        finally:
            temporary.unlink(missing_ok=True)
        _sync(path.parent)

    def delete(self, url: str) -> None:
        Path(url).unlink()


def _entry(name: str, status: os.stat_result) -> Entry:
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0  # so that nobody waits on a pipe or a device
    return Entry(name, stat.S_ISDIR(status.st_mode), size, f"{size}:{status.st_mtime_ns}")


def _create(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        if path.exists():  # a mounted bucket has no links, and so no test and write in one step
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        temporary.replace(path)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)
