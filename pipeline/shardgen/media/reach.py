"""Where a row's media path or URL leads, and whether the row may go there."""

import os
import posixpath
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.fetch.links import Link, require_allowed
from shardgen.stores.location import URL, Location, Stores
from shardgen.types.media import InputFolder

# In these a URL names a bucket, so a row cannot choose the address that is contacted.
BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "hf", "memory")
# As crawls have them: with space, quotes or brackets around them, or with no scheme.
UNTIDY_URL = re.compile(r"""[\s\ufeff"'<]*(https?:(?://|\\/\\/)|//(?=[\w-]+(?:\.[\w-]+)+[:/]))(.*)""", re.I | re.DOTALL)


class OutsideInputError(InvalidRowError):
    """Its row's path leads out of the job's input, and no --media-root has drawn that line."""

    def __init__(self, message: str, location: Location) -> None:
        super().__init__("media_not_allowed", message)
        self.location = location


@dataclass(frozen=True)
class Reach:
    folder: Location  # where relative paths start
    roots: Sequence[Location] = ()  # of --media-root, with links followed
    hosts: Sequence[str] = ()
    inputs: Sequence[Location] | None = None  # a job's input folders. None for the requests of a Python caller

    @classmethod
    def of(
        cls, folder: str | os.PathLike[str], stores: Stores, roots: Sequence[Location], hosts: Sequence[str] = ()
    ) -> "Reach":
        inputs = list(map(stores.at, folder.roots)) if isinstance(folder, InputFolder) else None
        return cls(stores.at(os.fspath(folder)), roots, hosts, inputs)

    def locate(self, path: str, noun: str) -> Location | Link:
        if untidy := UNTIDY_URL.fullmatch(path):
            scheme, rest = untidy[1].partition("/")[0].lower().rstrip(":\\"), untidy[2].rstrip(" \t\r\n\xa0\"'>")
            path = f"{scheme or 'https'}://" + rest.replace("\\/", "/").replace("&amp;", "&")
        folder, url = self.folder, URL.fullmatch(path)
        if url is None:
            location = replace(folder, origin="", path=path) if path.startswith("/") else folder / path
            location = _normal(location) if location.origin else location
        elif untidy and url["origin"] != folder.origin:
            require_allowed(path, self.hosts, f"the {noun} is a URL")
            return Link(path, noun)
        else:
            location = _in_a_store(url, folder, noun)
        self.require(location, noun)
        return (
            Link(f"{location}{location.query}", noun, is_own=True) if location.origin.startswith("http") else location
        )

    def require(self, location: Location, noun: str) -> None:
        if self.inputs is None and not self.roots:
            return
        # A root in or around an input folder says how far that folder's rows may go, links and all.
        inputs = [one for one in self.inputs or () if not any(_overlap(one.resolved(), root) for root in self.roots)]
        normal = _normal(location)
        # The user's own links are followed. But `link/..` would lead beside a link's target.
        if any(map(normal.below, inputs)) and (".." not in location.path or location.resolved() == normal.resolved()):
            return
        real = normal if location.origin else location.resolved()
        if any(map(real.below, [*self.roots, *map(Location.resolved, inputs)])):
            return
        if len(inputs) < len(self.inputs or [None]):
            raise InvalidRowError("media_not_allowed", f"{noun} {location} lies outside --media-root")
        advice = f"if the row may read it, add --media-root {shlex.quote(str(real.parent))}"
        raise OutsideInputError(f"{noun} {location} lies outside the input's folder; {advice}", real)


def media_roots(names: Sequence[str], stores: Stores) -> list[Location]:
    for root in (roots := list(map(stores.at, names))):
        if not root.origin and not ((entry := root.stat()) and entry.is_folder):
            raise BadJobError(f"media_root (--media-root) {root} is not a folder")
    return list(map(Location.resolved, roots))


def _normal(location: Location) -> Location:
    return replace(location, path=posixpath.normpath(location.path))


def _overlap(one: Location, other: Location) -> bool:
    return one == other or bool(one.below(other) or other.below(one))


def _in_a_store(url: re.Match[str], folder: Location, noun: str) -> Location:
    is_bucket = url["scheme"] in BUCKET_SCHEMES and re.fullmatch(r"[\w.-]*", url["host"])
    if is_bucket or url["scheme"] == "file" or url["origin"] == folder.origin:
        with suppress(BadJobError):
            return folder.stores.at(url[0])
    # Not quoted: a URL may hold a credential.
    raise InvalidRowError(
        "media_not_allowed", f"the {noun} is a URL of a kind that is not fetched; use a path, a bucket or http(s)"
    )
