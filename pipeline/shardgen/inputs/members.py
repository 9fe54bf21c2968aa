"""The files of one media shard. Their list is read only when it is needed, as a job may have ten million."""

import hashlib
import json
import posixpath
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from shardgen.inputs.files import partitions_in

Load = Callable[[], Mapping[str, int]]


@dataclass(unsafe_hash=True)
class Members(Mapping[str, int]):
    """By source, in row order: each file's size."""

    digest: str  # of `content`
    signature: str  # of the sources alone
    count: int
    # The first, the last, and one with each suffix and each set of partition folders.
    examples: Sequence[str] = field(compare=False)
    load: Load = field(compare=False)

    @classmethod
    def of(cls, load: Load) -> "Members":
        sizes, kinds = load(), dict[tuple[str, ...], str]()
        for name in sizes:
            kinds.setdefault((posixpath.splitext(name)[1].lower(), *(partitions_in(name) if "=" in name else ())), name)
        signature = hashlib.sha256("\0".join(sizes).encode()).hexdigest()[:32]
        examples = list(dict.fromkeys([*kinds.values(), *list(sizes)[-1:]]))
        return cls(digest_of(_as_json(sizes)), signature, len(sizes), examples, load)

    @property
    def content(self) -> bytes:
        return _as_json(self.load())

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return iter(_loaded(self))

    def __getitem__(self, source: str) -> int:
        return _loaded(self)[source]

    def items(self) -> ItemsView[str, int]:
        return _loaded(self).items()


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _as_json(sizes: Mapping[str, int]) -> bytes:
    return json.dumps(list(sizes.items())).encode()


@lru_cache(maxsize=8)
def _loaded(members: Members) -> Mapping[str, int]:
    return members.load()


NO_MEMBERS = Members.of(dict)
