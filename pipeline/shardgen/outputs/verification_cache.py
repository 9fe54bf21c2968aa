"""What earlier runs have verified, so that a rerun need not read it again.

Each fact names the size and time of the file that it is about, so it stays true. Workers can therefore add facts
with no order between them, and losing one costs only time.
"""

import hashlib
import json
import time
import uuid
from contextlib import suppress
from typing import Any

from shardgen.errors import JobError
from shardgen.outputs.folder import OutputFolder
from shardgen.stores.location import map_requests

SAVE_INTERVAL_S = 120
MAX_FILES = 8  # more are merged


class VerificationCache:
    """Facts about files that have been read and checked. They are stored in the folder `ledger`."""

    def __init__(self, output: OutputFolder, read_only: bool = False) -> None:
        self._output, self._read_only = output, read_only
        self._files = [file.location for file in output.files("ledger")]
        self._location = output.metadata_folder / "ledger" / f"{uuid.uuid4().hex}.json"
        self._stored: dict[str, Any] = {}
        for content in map_requests(output.read_json, self._files, output.location):
            if isinstance(content, dict) and content.get("sha256") == _digest(content.get("facts")):
                self._stored |= content["facts"]
        self._used: dict[str, Any] = {}
        self._new: dict[str, Any] = {}
        self._saved_facts, self._saved_at = 0, time.monotonic()

    def get(self, fact: str) -> Any:
        if fact in self._stored:
            self._used[fact] = self._stored[fact]
        return self._new.get(fact) or self._stored.get(fact)

    def add(self, fact: str, value: Any = True) -> None:
        self._new[fact] = value

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_INTERVAL_S:
            self.save(merge=False)

    def save(self, merge: bool = True) -> None:
        """Merging keeps only the facts that this run had a use for, so it waits until the run has looked at all."""
        self._saved_at, new = time.monotonic(), dict(self._new)
        if self._read_only or len(new) == self._saved_facts:
            return
        merged = self._files if merge and len(self._files) >= MAX_FILES else []
        facts = self._used | new if merged else new
        with suppress(JobError):  # a finished job's folder may be read-only
            self._output.write_json(self._location, {"facts": facts, "sha256": _digest(facts)})
            self._saved_facts = len(new)
            if merged:
                self._new, self._saved_facts, self._files = facts, len(facts), []
                self._output.delete(merged)


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
