"""What an output folder holds for each shard, and whether that still answers the input."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from shardgen.errors import BadJobError
from shardgen.records import FAILED
from shardgen.storage.hashing import RowHash
from shardgen.storage.inputs import InputFile, RowReader
from shardgen.storage.ledger import Ledger
from shardgen.storage.manifest import Manifest, Shard, shard_name
from shardgen.storage.output import Listed, OutputFolder, map_requests
from shardgen.storage.readers.parquet import read_batches
from shardgen.storage.results import Receipt, Saved, read_receipt, read_results


@dataclass
class ShardState:
    shard: Shard
    published: Saved | None = None
    checkpoints: list[Saved] = field(default_factory=list)

    @property
    def saved(self) -> list[Saved]:
        return [self.published, *self.checkpoints] if self.published else self.checkpoints

    @property
    def published_rows(self) -> int:
        return self.published.receipt.rows if self.published else 0

    @property
    def complete(self) -> bool:
        return self.published is not None and self.published_rows == self.shard.rows

    def remove(self, condition: Callable[[Receipt], bool]) -> list[Listed]:
        removed = [saved for saved in self.saved if condition(saved.receipt)]
        self.published = None if self.published in removed else self.published
        self.checkpoints = [saved for saved in self.checkpoints if saved not in removed]
        return [saved.file for saved in removed]

    def remove_spent_checkpoints(self) -> list[Listed]:
        """Those whose rows were published, by a worker that then died before it could delete them."""
        if self.published is None:
            return []
        own = self.published.receipt
        return self.remove(lambda other: other is not own and other.rows <= own.rows and other.round <= own.round)

    def counts(self, rows: int | None = None) -> Counter[str]:
        """By status: the published rows, and those that only checkpoints hold, among the shard's first `rows`."""
        low, high = (self.shard.start + count for count in (self.published_rows, rows or self.shard.rows))
        statuses: dict[int, str] = {}
        for file, _ in self.checkpoints if low < high else ():
            with suppress(BadJobError):  # another worker has deleted it
                for _, batch in read_batches(file.place, file.entry, columns=["row", "status"]):
                    statuses |= zip(*(column.to_pylist() for column in batch.columns), strict=True)
        own = Counter(status for row, status in statuses.items() if low <= row < high)
        return own + Counter(self.published.receipt.counts if self.published else {})


@dataclass
class Survey:
    manifest: Manifest
    states: dict[int, ShardState]  # by shard number
    damaged: list[Listed] = field(default_factory=list)
    strays: list[Listed] = field(default_factory=list)  # ours, but of no shard in the manifest
    foreign: list[Listed] = field(default_factory=list)  # not written by shardgen under that name

    @property
    def is_worth_keeping(self) -> bool:
        """Not if nothing is saved, or only the failures of a trial, which showed a fault of the job's."""
        states = self.states.values()
        counts = [receipt.counts for state in states for _, receipt in state.saved]
        has_answers = any(status not in FAILED for own in counts for status in own)
        return has_answers or (any(counts) and all(state.complete for state in states))

    def states_of(self, source: str) -> list[ShardState]:
        cut = self.manifest.files.get(source)
        return [self.states[shard.number] for shard in cut.shards] if cut else []


def take_survey(output: OutputFolder, ledger: Ledger, trust_ledger: bool = True) -> Survey:
    # Checkpoints become results, and results follow their manifest entry. So in this order nothing is missed.
    checkpoints, results, manifest = output.files("checkpoints"), output.results(), Manifest.read(output)
    survey = Survey(manifest, {shard.number: ShardState(shard) for shard in manifest.shards})
    by_name = {shard_name(state.shard.source, state.shard.start): state for state in survey.states.values()}

    def receipt_of(file: Listed) -> Receipt | None:
        if trust_ledger and (known := ledger.get(_result_fact(file))):
            return Receipt(**known)
        receipt = read_receipt(file)
        if receipt and file.place.parent == output.place:
            note_result(ledger, Saved(file, receipt))
        return receipt

    files = [*results, *checkpoints]
    for number, (file, receipt) in enumerate(zip(files, map_requests(receipt_of, files, output.place), strict=True)):
        is_result = number < len(results)
        name = file.entry.name.removesuffix(".parquet") if is_result else file.entry.name.partition(".")[0]
        is_ours = receipt is not None and shard_name(receipt.source, receipt.start) == name
        if name not in by_name:
            (survey.strays if is_ours else survey.foreign if is_result else []).append(file)
        elif not (receipt and is_ours):
            if (now := file.place.stat()) and now.size == file.entry.size:  # or a worker has just replaced it
                survey.damaged.append(file)
        elif is_result:
            by_name[name].published = Saved(file, receipt)
        else:
            by_name[name].checkpoints.append(Saved(file, receipt))
    return survey


def note_result(ledger: Ledger, saved: Saved) -> None:
    ledger.add(_result_fact(saved.file), asdict(saved.receipt))


def is_verified(receipt: Receipt, stamp: str, rows: int, ledger: Ledger) -> bool:
    """Whether the input with this stamp is known to have so many rows, and among them the receipt's own."""
    return (receipt.input_stamp, receipt.input_rows) == (stamp, rows) or bool(
        ledger.get(_input_fact(receipt, stamp, rows))
    )


def outdated_receipts(file: InputFile, states: Sequence[ShardState], ledger: Ledger) -> list[Receipt]:
    """Those made from rows that the file no longer holds. It reads only rows that are not verified at its stamp."""
    outdated, reader, stamp = [], RowReader(), file.entry.stamp
    for state in states:
        receipts = [receipt for _, receipt in state.saved if not is_verified(receipt, stamp, file.rows, ledger)]
        rows, position = RowHash(), state.shard.start
        for receipt in sorted(receipts, key=lambda receipt: receipt.rows):
            if (stop := receipt.start + receipt.rows) <= file.rows:
                for _, batch in reader.read(file, position, stop):
                    rows.add(batch)
                position = stop
            if position == stop and rows.digest() == receipt.input_digest:
                ledger.add(_input_fact(receipt, stamp, file.rows))
            else:
                outdated.append(receipt)
    return outdated


def replaced_members(survey: Survey, album: str, sizes: Mapping[str, int]) -> list[str]:
    """An album's files that have an answer, and whose size is no longer what it was then."""
    members = survey.manifest.files[album].members
    resized = {row: name for row, (name, size) in enumerate(members.items()) if sizes.get(name, size) != size}
    saved = [saved for state in survey.states_of(album) for saved in state.saved] if resized else []
    answered = {row for own in saved for row, result in read_results(own) if result.status not in FAILED}
    return [name for row, name in resized.items() if row in answered]


def _result_fact(file: Listed) -> str:
    return f"result {file.entry.name} {file.entry.stamp}"


def _input_fact(receipt: Receipt, stamp: str, rows: int) -> str:
    return f"input {receipt.source} {stamp} {rows} {receipt.start} {receipt.input_digest}"
