"""From a step to its batch. The block tables and each slot's last token stay on the device between steps."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels.batch import TILE, Batch, Previous, Prompts, Queries
from shardgen.kernels.device import staged, upload
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.kernels.step import SCRATCH, Chunk, Decodes, TableWrite

# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
ALIGNMENT = 4
# Reading shared pages together is a pass of its own, which must save reading this many pages.
MIN_SAVED_PAGES = 16

Arrays = dict[Any, NDArray[Any]]


class GraphShape(NamedTuple):
    """Decodes that are filled up to one shape have each of their tensors at the same address."""

    sequences: int
    tokens: int
    max_per_sequence: int
    buffer: Tensor


class TokenRuns(NamedTuple):
    """Consecutive tokens of each of several sequences, laid end to end."""

    bounds: NDArray[Any]  # [sequences + 1]
    owners: NDArray[Any]  # [tokens]: the index of its sequence
    offsets: NDArray[Any]  # [tokens]: its place in its run

    @classmethod
    def of(cls, lengths: Sequence[int] | NDArray[Any]) -> "TokenRuns":
        bounds, owners = np.concatenate([[0], np.cumsum(lengths)]), np.arange(len(lengths)).repeat(lengths)
        return cls(bounds, owners, np.arange(len(owners)) - bounds[owners])


class Packer:
    """The host has a copy of the block tables, to look up where tokens are stored. SCRATCH wraps to the last of all."""

    def __init__(
        self,
        pools: Mapping[int | None, int],
        rows: int,
        slots: int,
        max_tokens: int,
        device: torch.device,
        with_previous: bool = False,
    ) -> None:
        """`pools` gives the pages for each window. Of the `slots` of recurrent state, the first `rows` have tables."""
        self._pools, self._rows, self._slots, self._device = pools, rows, slots, device
        self._with_previous = with_previous
        self._host_tables = np.zeros((len(pools), rows + 1, max_tokens // PAGE_SIZE + 1), np.int32)
        self._device_tables = torch.empty(self._host_tables.shape, dtype=torch.int32, device=device)
        for pool, pages in enumerate(pools.values()):
            self._host_tables[pool, SCRATCH] = pages
            self._device_tables[pool, SCRATCH].fill_(pages)
        self._tables = dict(zip(pools, self._device_tables.flatten(1), strict=True))
        self.last_tokens = torch.zeros(slots + 1, dtype=torch.int32, device=device)

    def static_buffer(self, tokens: int) -> Tensor:
        """Room for any decodes of up to so many tokens."""
        size = tokens * (13 + TILE // 2 + len(self._pools)) + 20 * ALIGNMENT
        return torch.zeros(size, dtype=torch.int32, device=self._device)

    def write_tables(self, writes: Sequence[TableWrite]) -> None:
        runs = TokenRuns.of([len(write.pages) for write in writes])
        pools, slots, firsts = np.array([write[:3] for write in writes]).T[:, runs.owners]
        pages = np.fromiter(chain.from_iterable(write.pages for write in writes), int, len(pools))
        pages %= np.array([*self._pools.values()])[pools] + 1
        cells = np.ravel_multi_index((pools, slots, firsts + runs.offsets), self._host_tables.shape)
        self._host_tables.flat[cells] = pages
        sent = self.send({"cells": cells, "pages": pages})
        self._device_tables.view(-1)[sent["cells"]] = sent["pages"]

    def pack(self, chunks: Sequence[Chunk], decodes: Decodes | None, shape: GraphShape | None = None) -> Batch:
        """All that is new in a step travels to the device in one copy."""
        parts, media = dict[str, Arrays](), list[Tensor]()
        if chunks:
            parts["prompts"], media = self._prompt_arrays(chunks)
        if decodes:
            parts["decodes"] = self._decode_arrays(decodes, shape)
        tokens, positions, slots, places, shared = (
            np.concatenate([part.pop(name) for part in parts.values()], axis=-1)
            for name in ("tokens", "positions", "token_slots", "token_places", "shared_pages")
        )
        arrays: Arrays = {"tokens": tokens, "positions": positions}
        for pool, window in enumerate(self._pools):
            arrays["cells", window] = (
                self._host_tables[pool, slots, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
            )
        if self._with_previous:
            follows = np.r_[False, (np.diff(slots) == 0) & (np.diff(places) == 1)]
            arrays["previous"] = np.where(follows, np.arange(len(slots)) - 1, len(slots) + slots % (self._slots + 1))
            pages = self._host_tables[-1, np.where(places, slots, SCRATCH), (places - 1) // PAGE_SIZE]
            arrays["previous_cells"] = pages * PAGE_SIZE + (places - 1) % PAGE_SIZE
        border = int(parts["prompts"]["bounds"][-1]) if chunks else 0
        if decodes:
            parts["decodes"] |= self._query_arrays(slots[border:], places[border:], shared[border:])
        if chunks:
            arrays["media_indices"] = parts["prompts"].pop("media_indices")
            lasts = parts["prompts"]["bounds"][1:] - 1
            earlier = [
                index
                for last, chunk in zip(lasts.tolist(), chunks, strict=True)
                for index in range(last - chunk.earlier_logits, last)
            ]
            newest = arrays["newest"] = np.r_[lasts, border : len(tokens), np.array(earlier, int)]
            parts["newest"] = self._query_arrays(slots[newest], places[newest], shared[newest])
            parts["newest"] |= {"bounds": np.arange(len(newest) + 1), "slots": slots[newest] % (self._slots + 1)}
        arrays |= {(part, name): array for part, named in parts.items() for name, array in named.items()}
        sent = self.send(arrays, shape.buffer if shape else None)
        tensors: dict[str, Any] = {part: {name: sent[part, name] for name in named} for part, named in parts.items()}

        def queries(part: str, max_per_sequence: int) -> Queries:
            may_share = bool(shape or parts[part]["shared"].any())
            return Queries(max_per_sequence, may_share, self._tables, **tensors[part])

        prompts = decoding = None
        if chunks:
            lengths, pasts = [len(chunk.tokens) for chunk in chunks], [chunk.start for chunk in chunks]
            two_way = any(chunk.media.two_way for chunk in chunks if chunk.media)
            prompts = Prompts(lengths, pasts, two_way, self._tables, **tensors["prompts"])
        if decodes:
            longest_draft, count = max(map(len, decodes.drafts), default=0), len(decodes.slots)
            decoding = queries("decodes", shape.max_per_sequence if shape else 1 + longest_draft)
            sent["tokens"][border:][decoding.bounds[:count]] = self.last_tokens[decoding.slots[:count]]
        cells = {window: sent["cells", window] for window in self._pools}
        return Batch(
            *(sent["tokens"], sent["positions"], cells, prompts, decoding),
            *(decoding if decoding and not chunks else queries("newest", 1), sent.get("newest")),
            *(sent.get("media_indices"), media),
            Previous(sent["previous"], sent["previous_cells"]) if self._with_previous else None,
        )

    def send(self, arrays: Arrays, buffer: Tensor | None = None) -> dict[Any, Tensor]:
        """Uploads the arrays as int32 in one copy, to the start of `buffer` if there is one."""
        sizes = [-(-array.size // ALIGNMENT) * ALIGNMENT for array in arrays.values()]
        host, starts, start = np.zeros(sum(sizes), np.int32), [], 0
        for array, size in zip(arrays.values(), sizes, strict=True):
            host[start : start + array.size] = array.ravel()
            starts.append(start)
            start += size
        if buffer is None:
            buffer = upload(torch.from_numpy(host), self._device)
        else:
            buffer[: len(host)].copy_(staged(torch.from_numpy(host), self._device), non_blocking=True)
        return {
            name: buffer.as_strided(array.shape, (*array.shape[1:], 1), start)
            for (name, array), start in zip(arrays.items(), starts, strict=True)
        }

    def _prompt_arrays(self, chunks: Sequence[Chunk]) -> tuple[Arrays, list[Tensor]]:
        """With the embeddings of the chunks' pictures."""
        lengths, starts, slots, shifts = np.array(
            [
                (len(chunk.tokens), chunk.start, chunk.slot, chunk.media.position_shift if chunk.media else 0)
                for chunk in chunks
            ]
        ).T
        bounds, owners, reach = TokenRuns.of(lengths)
        places = starts[owners] + reach
        positions, media_indices, media = np.tile(places + shifts[owners], (3, 1)), [places[:0]], []
        for first, (tokens, start, _, embedded, _) in zip(bounds.tolist(), chunks, strict=False):
            if not embedded:
                continue
            inside = np.flatnonzero((embedded.indices >= start) & (embedded.indices < start + len(tokens)))
            media_indices.append(first + (indices := embedded.indices[inside] - start))
            runs = np.split(inside, np.flatnonzero(np.diff(inside) > 1) + 1)
            media += [embedded.embeddings[run[0] : run[-1] + 1] for run in runs if len(run)]
            if embedded.positions is not None:
                known = embedded.positions[:, start : start + len(tokens)]
                positions[:, first : first + known.shape[1]] = known
            if embedded.two_way:
                reach[media_indices[-1]] = _ends_of_runs(indices)
        return {
            "tokens": np.concatenate([np.asarray(chunk.tokens, np.int32) for chunk in chunks]),
            "positions": positions,
            "token_slots": slots[owners],
            "token_places": places,
            "shared_pages": np.zeros_like(places),
            "media_indices": np.concatenate(media_indices),
            "bounds": bounds,
            "pasts": starts,
            "slots": slots % (self._slots + 1),
            "table_starts": self._table_starts(slots),
            "reach": reach,
        }, media

    def _decode_arrays(self, decodes: Decodes, shape: GraphShape | None) -> Arrays:
        count, columns = len(decodes.slots), np.stack(decodes[:4])
        bounds, slots, tokens = np.arange(count + 1), decodes.slots, np.zeros(count, np.int32)
        buffered = np.zeros(shape.sequences if shape else count, int)
        buffered[:count] = 0 if decodes.buffered is None else decodes.buffered
        if decodes.drafts:
            bounds, owners, offsets = TokenRuns.of([1 + len(draft) for draft in decodes.drafts])
            columns = columns[:, owners]
            columns[1] += offsets
            tokens = np.fromiter(chain.from_iterable([0, *draft] for draft in decodes.drafts), np.int32)
        if shape:
            missing = shape.tokens - len(tokens)
            columns = np.concatenate([columns, np.tile([[SCRATCH], [0], [0], [0]], missing)], axis=1)
            tokens = np.concatenate([tokens, np.zeros(missing, np.int32)])
            slots = np.concatenate([slots, np.full(shape.sequences - count, SCRATCH)])
            bounds = np.concatenate(
                [bounds, (bounds[-1] + 1 + np.arange(shape.sequences - count)).clip(0, shape.tokens)]
            )
        token_slots, places, shifts, shared = columns
        return {
            "tokens": tokens,
            "positions": np.broadcast_to(places + shifts, (3, len(places))),
            "token_slots": token_slots,
            "token_places": places,
            "shared_pages": shared,
            "bounds": bounds,
            "slots": slots % (self._slots + 1),
            "buffered": buffered,
        }

    def _query_arrays(self, slots: NDArray[Any], places: NDArray[Any], shared_pages: NDArray[Any]) -> Arrays:
        """Sequences that have one page in common have all before it in common too."""
        shared, tiles = np.zeros(len(slots), int), np.full((len(slots) // 2, TILE), -1)
        if None in self._pools and len(members := np.flatnonzero(shared_pages)):
            last_shared = self._host_tables[-1, slots[members], shared_pages[members] - 1]
            order = np.argsort(last_shared, kind="stable")
            members, sizes = members[order], np.unique(last_shared, return_counts=True)[1]
            pays = shared_pages[members[sizes.cumsum() - 1]] * (sizes - 1) >= MIN_SAVED_PAGES
            members, sizes = members[pays.repeat(sizes)], sizes[pays]
            _, groups, ranks = TokenRuns.of(sizes)
            tile_counts = -(-sizes // TILE)
            shared[members] = shared_pages[members]
            tiles[(tile_counts.cumsum() - tile_counts)[groups] + ranks // TILE, ranks % TILE] = members
        return {"table_starts": self._table_starts(slots), "places": places, "shared": shared, "tiles": tiles}

    def _table_starts(self, slots: NDArray[Any]) -> NDArray[Any]:
        starts: NDArray[Any] = slots % (self._rows + 1) * self._host_tables.shape[2]
        return starts


def _ends_of_runs(indices: NDArray[Any]) -> NDArray[Any]:
    """For each number, the last of the consecutive run that it is in."""
    ends: NDArray[Any] = np.setdiff1d(indices, indices - 1)
    return ends[np.searchsorted(ends, indices)]
