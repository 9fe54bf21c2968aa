"""A crash at each storage operation in turn. After it no operation works, so no clean-up can hide a fault."""

import random
import threading
from contextlib import suppress

import pytest

from shardgen.stores.local import LocalStore
from shardgen.stores.remote import RemoteStore
from support.jobs import files_at, names_in, prompts, status_of, write_shard

OPERATIONS = ("stat", "entries", "read", "put", "delete")


class Crash(BaseException):
    pass


class Fuse:
    """Counts the operations of every store, and blows at one."""

    def __init__(self, monkeypatch):
        self._lock = threading.Lock()
        self.set(None)
        for store in (LocalStore, RemoteStore):
            for name in OPERATIONS:
                monkeypatch.setattr(store, name, self._wrapped(getattr(store, name)))

    def set(self, at, takes_effect=False):
        self.count, self.blown, self._at, self._takes_effect = 0, False, at, takes_effect

    def _wrapped(self, operation):
        def wrapped(*arguments):
            with self._lock:
                self.count += 1
                is_last = self.count == self._at
                self.blown = blown = self.blown or is_last
            if not blown or (is_last and self._takes_effect):
                try:
                    return operation(*arguments)
                finally:
                    if blown:
                        raise Crash
            raise Crash

        return wrapped


def first_run(run, folder):
    return {}


def retry(run, folder):
    run(max_new_tokens=2)
    return {"retry_failed": True}


def overwrite(run, folder):
    write_shard(f"{folder}/a.parquet", prompt=[*prompts(4), "other", "rows", "and", "more"])
    run()
    write_inputs(folder)
    return {"overwrite": True}


def write_inputs(folder):
    write_shard(f"{folder}/a.parquet", prompt=[*prompts(4), ""])
    write_shard(f"{folder}/b.parquet", prompt=["last"])


@pytest.mark.parametrize(
    ("root", "prepare"),
    [("disk", first_run), ("disk", retry), ("disk", overwrite), ("s3", first_run)],
    indirect=["root"],
)
def test_each_rerun_gives_the_uninterrupted_results(job, root, prepare, monkeypatch):
    folder, rng, fuse = f"{root}/in", random.Random(0), Fuse(monkeypatch)
    write_inputs(folder)

    def run(output=f"{root}/before", **settings):
        return job(
            input=folder, output=output, shard_rows=3, batch_size=1, checkpoint_seconds=0, token_ids=True, **settings
        )

    expected = run(f"{root}/whole").table
    settings, (files, path) = prepare(run, folder), files_at(root)
    for at in range(1, 1000):
        output = f"{root}/{at}"
        if files.exists(f"{path}/before"):
            files.copy(f"{path}/before", f"{path}/{at}", recursive=True)
        fuse.set(at, takes_effect=rng.random() < 0.5)
        with suppress(Crash):
            run(output, **settings)
        if not fuse.blown:
            break
        fuse.set(None)
        again = run(output, **settings)
        assert again.code == 0 and again.table == expected, (at, again.end)
        assert status_of(output)["audit"]["ok"], at
        assert not [name for name in names_in(output) if name.endswith((".checkpoint", ".tmp"))], at
    assert 25 < at < 999
