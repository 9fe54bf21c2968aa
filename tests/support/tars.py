"""Tars written with Python's own tarfile, and read with the webdataset package."""

import io
import json
import tarfile

import fsspec

from support.media import encoded, picture


def samples(count, start=0):
    return {
        name: data
        for n in range(start, start + count)
        for name, data in {
            f"{n:05}.jpg": encoded(picture(n), "JPEG"),
            f"{n:05}.json": json.dumps({"width": n, "prompt": "a made-up prompt", "id": f"own {n}"}).encode(),
            f"{n:05}.txt": f"alt {n}".encode(),
        }.items()
    }


def tar_bytes(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    with fsspec.open(str(path), "wb") as file:
        file.write(tar_bytes(members, mode))
    return path


def read_back(*paths):
    import webdataset

    return list(webdataset.WebDataset(list(map(str, paths)), shardshuffle=False, empty_check=False))
