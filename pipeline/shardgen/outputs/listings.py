"""What one worker has found among the inputs, stored so that the others need not list them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from shardgen.outputs.folder import OutputFolder
from shardgen.stores.location import Location


@dataclass(frozen=True)
class StoredListing:
    """With `expires`, it only says that a worker is listing. With no `files`, that worker had nothing to share."""

    expires: float = 0
    time: float = 0  # at which the listing began
    files: str = ""  # the digest of the manifest's files, to which it belongs
    tables: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by source: its location, size and stamp
    media: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by media shard: the members that are gone

    @property
    def is_under_way(self) -> bool:
        return self.expires > time.time()


def latest_listing(output: OutputFolder) -> tuple[int, StoredListing]:
    """Its number too, which is -1 if there is none."""
    numbers = [int(stem) for file in output.files("listing") if (stem := file.entry.name[:-5]).isdecimal()]
    try:
        return max(numbers), StoredListing(**output.read_json(listing_location(output, max(numbers))))
    except (ValueError, TypeError):
        return max(numbers, default=-1), StoredListing()


def write_listing(output: OutputFolder, number: int, listing: StoredListing, replace: bool = True) -> None:
    output.write_json(listing_location(output, number), asdict(listing), replace)


def listing_location(output: OutputFolder, number: int) -> Location:
    return output.metadata_folder / "listing" / f"{number:08}.json"
