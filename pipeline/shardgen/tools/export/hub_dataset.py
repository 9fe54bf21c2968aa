"""Publishing a dataset on the hub. Only one of its files is on the disk at a time.

An export's files go into a folder of their own, and the last commit points the card there. So readers never get a mix
of two exports, and one that was interrupted uploads nothing twice.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors, utils

from shardgen.errors import BadJobError, JobError, http_status, one_line
from shardgen.outputs.job_results import JobResults
from shardgen.stores.hub import retry_hub
from shardgen.tools.export.base import ExportOptions
from shardgen.tools.export.dataset_folder import row_groups, write_file
from shardgen.tools.export.hub_card import TAG, Redactor, card_of

T = TypeVar("T")
FILES_A_COMMIT, FILES_A_FOLDER = 99, 5000  # the hub advises up to 100 and 10,000
OURS = re.compile(r"data/[0-9a-f]{12}/\d+/train-\d{5,}\.parquet")
CARD, NOTES = "README.md", re.compile(r"\..*|README\.md|(?i:licen[cs]e(\.md)?)")


class HubDataset:
    """It stands where `DatasetFolder` does."""

    def __init__(self, results: JobResults, options: ExportOptions) -> None:
        if not (found := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)", options.hub or "")):
            raise BadJobError(f"-o must name a dataset as hf:OWNER/NAME, not {options.hub!r}")
        utils.disable_progress_bars()
        self._name, self._results, self._options, self._api = found[1], results, options, HfApi()
        self._redactor, self._has_changed = Redactor(results), False
        made_of = [sorted(options.statuses), *((saved.file.entry, saved.metadata) for saved in results.saved)]
        self._folder = f"data/{hashlib.sha256(ascii(made_of).encode()).hexdigest()[:12]}"
        self._is_private, self._files = self._call(self._look)
        if not (self._is_private or options.public):
            raise BadJobError(f"hf:{self._name} is public; add --public to publish there, or choose another -o")
        if other := min(
            (path for path in self._files if not (OURS.fullmatch(path) or NOTES.fullmatch(path))), default=None
        ):
            raise BadJobError(f"hf:{self._name} holds {other}, which no export of a dataset wrote; choose another -o")
        if CARD in self._files and not options.overwrite and self._folder not in (card := self._call(self._card)):
            what = "a dataset" if f'"{TAG}"' in card or f"- {TAG}" in card else "a card of its own"
            raise BadJobError(f"hf:{self._name} holds {what}; add --overwrite to replace it")

    def write(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> int:
        """Returns the number of files."""
        groups, paths, rows = row_groups(map(self._redactor.batch, batches)), list[str](), 0
        uploaded: list[CommitOperationAdd] = []
        with tempfile.TemporaryDirectory() as scratch:
            for number, first in enumerate(groups):
                if not number:  # most faults of the input have shown by now
                    self._call(
                        lambda: self._api.create_repo(self._name, repo_type="dataset", private=True, exist_ok=True)
                    )
                if len(uploaded) == FILES_A_COMMIT:
                    self._commit("Add files", uploaded)
                    uploaded = []
                paths.append(f"{self._folder}/{number // FILES_A_FOLDER}/train-{number:05}.parquet")
                with (local := Path(scratch, str(number))).open("wb") as file:
                    rows += write_file(file, schema, first, groups)
                uploaded += self._uploaded(paths[-1], local)
            if paths:
                self._finish(paths, rows, uploaded)
        return len(paths)

    def release(self, is_whole: bool) -> Iterator[str]:
        """Makes it public if that was asked for, and yields what to tell the user."""
        if self._options.public and self._is_private and is_whole:
            self._call(lambda: self._api.update_repo_settings(self._name, repo_type="dataset", private=False))
            self._is_private = False
        if changed := ", ".join(sorted(self._redactor.changed)):
            yield f"Local folders, tokens or the signatures of URLs were taken out of: {changed}."
        visibility = "private" if self._is_private else "public"
        yield f"The dataset is {visibility}, at {self._api.endpoint}/datasets/{self._name}"

    def _uploaded(self, path: str, local: Path) -> list[CommitOperationAdd]:
        """Nothing if the repository has that file."""
        added = CommitOperationAdd(path, local)
        if is_new := self._files.get(path) != added.upload_info.sha256.hex():
            self._call(lambda: self._api.preupload_lfs_files(self._name, [added], repo_type="dataset"))
        if not (is_new and added.path_or_fileobj):  # or the hub wants it inside the commit
            local.unlink()
        self._has_changed |= is_new
        return [added] * is_new

    def _finish(self, paths: Sequence[str], rows: int, uploaded: list[CommitOperationAdd]) -> None:
        options = self._options
        card = card_of(self._results, self._name, f"{self._folder}/*/train-*.parquet", rows, options.statuses)
        # A card that already points here may have been edited since.
        is_current = CARD in self._files and not (options.overwrite or self._has_changed)
        added = uploaded + ([] if is_current else [CommitOperationAdd(CARD, card.encode())])
        old = sorted(set(filter(OURS.fullmatch, self._files)) - set(paths), key=lambda path: self._folder not in path)
        room = FILES_A_COMMIT + 1 - len(added)
        self._commit("Publish the dataset", added, old[:room])
        for start in range(room, len(old), FILES_A_COMMIT):
            self._commit("Remove an earlier export", [], old[start : start + FILES_A_COMMIT])

    def _commit(self, message: str, added: Sequence[CommitOperationAdd], deleted: Sequence[str] = ()) -> None:
        tries = count()

        def commit() -> None:
            """One that failed may have landed all the same, and a file cannot be deleted twice."""
            there = self._look()[1] if next(tries) and deleted else deleted
            operations: list[CommitOperation] = [
                *added,
                *(CommitOperationDelete(one) for one in deleted if one in there),
            ]
            if operations:
                self._api.create_commit(self._name, operations, commit_message=message, repo_type="dataset")

        self._call(commit)

    def _look(self) -> tuple[bool, dict[str, str | None]]:
        """Whether the repository is private, or new, and the SHA-256 of each of its large files."""
        with suppress(errors.RepositoryNotFoundError):
            is_private = bool(self._api.dataset_info(self._name, expand=["private"]).private)
            tree = self._api.list_repo_tree(self._name, recursive=True, repo_type="dataset")
            return is_private, {
                one.path: one.lfs.sha256 if one.lfs else None for one in tree if isinstance(one, RepoFile)
            }
        return True, {}

    def _card(self) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            path = self._api.hf_hub_download(self._name, CARD, repo_type="dataset", cache_dir=scratch)
            return Path(path).read_text("utf-8", "replace")

    def _call(self, operation: Callable[[], T]) -> T:
        try:
            return retry_hub(
                self._results.output.location.stores, f"could not publish hf:{self._name}: the hub", operation
            )
        except JobError:
            raise
        except Exception as error:
            hint = "; set HF_TOKEN to a token that may write there" if http_status(error) in (401, 403) else ""
            raise BadJobError(f"cannot publish hf:{self._name}: {one_line(str(error))}{hint}") from error
