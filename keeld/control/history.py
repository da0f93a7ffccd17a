"""What a node remembers of its generations, and the file that it keeps this in."""

import hashlib
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from keeld.errors import StartupError
from keeld.state import StateDir, Versioned, read_versioned
from keeld.wire.control import GenerationStatus, HistoryEntry

FILE = "generations.json"
FORMAT = 1
RETAINED = 8  # beside the active one; as many failed candidates are listed too
ENTRIES = 100


class Bundle(Struct, frozen=True):
    """A file as it was read. Its `env:` and `file:` secrets are not resolved."""

    source: str
    text: str

    @property
    def folder(self) -> Path:
        return Path(self.source).parent

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def reads_like(self, other: "Bundle") -> bool:
        return (self.text, self.folder) == (other.text, other.folder)


class Record(Struct, frozen=True):
    number: int
    status: GenerationStatus
    bundle: Bundle | None
    note: str | None = None


class Retreat(Struct, frozen=True):
    """The latest rollback's target, and the digests of what rollbacks have left behind."""

    target: Bundle
    abandoned: tuple[str, ...]


def is_trial(entry: HistoryEntry) -> bool:
    """Its number was only a candidate's, and goes to whichever comes next."""
    return entry.status in ("staged", "rejected")


class Ledger(Versioned, frozen=True):
    """Immutable, so that the next one can be on disk before it is in force. Newest first."""

    number: int
    bundle: Bundle
    records: tuple[Record, ...] = ()  # all but the active generation
    entries: tuple[HistoryEntry, ...] = ()
    retreat: Retreat | None = None

    @classmethod
    def load(cls, state_dir: Path) -> Self | None:
        file = state_dir / FILE
        try:
            return read_versioned(
                file,
                cls,
                FORMAT,
                if_newer="delete the file to begin a new history",
                if_damaged="delete it to begin a new history",
            )
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StartupError(f"cannot read {file}: {error.strerror}") from error

    def save(self, state: StateDir) -> None:
        try:
            state.write(FILE, msgspec.json.encode(self) + b"\n")
        except OSError as error:
            raise StartupError(f"cannot write {state.path / FILE}: {error.strerror}") from error

    @property
    def next_number(self) -> int:
        return max([self.number, *(record.number for record in self.records)]) + 1

    def start_from(self, file: Bundle) -> Bundle:
        """What a start uses, given the content of the start-up file."""
        if self.retreat and file.digest in self.retreat.abandoned:
            return self.retreat.target
        return file

    def noting(self, entry: HistoryEntry) -> Self:
        # Counted apart, so that a job that previews all day cannot push out who changed what.
        entries = (entry, *self.entries)
        alike = [n for n, each in enumerate(entries) if is_trial(each) == is_trial(entry)]
        dropped = set(alike[ENTRIES:])
        return replace(self, entries=tuple(e for n, e in enumerate(entries) if n not in dropped))

    def failing(self, note: str) -> Self:
        return self._keeping(Record(self.next_number, "failed_prepare", None, note))

    def activating(self, bundle: Bundle, *, is_startup_file: bool) -> Self:
        """Content that is activated on purpose is no longer abandoned.

        Once the start-up file is in force again, earlier rollbacks have nothing to guard against.
        """
        retreat = None
        if self.retreat and not is_startup_file:
            abandoned = tuple(each for each in self.retreat.abandoned if each != bundle.digest)
            retreat = replace(self.retreat, abandoned=abandoned)
        return replace(self._advancing(bundle, "previous"), retreat=retreat)

    def rolling_back(self, target: Bundle) -> Self:
        left = [self.bundle.digest, *(self.retreat.abandoned if self.retreat else ())]
        abandoned = tuple(each for each in dict.fromkeys(left) if each != target.digest)
        retreat = Retreat(target, abandoned[:ENTRIES])
        return replace(self._advancing(target, "rolled_back"), retreat=retreat)

    def _advancing(self, bundle: Bundle, leaving: GenerationStatus) -> Self:
        older = tuple(
            replace(record, status="superseded") if record.status == "previous" else record
            for record in self.records
        )
        advanced = replace(self, number=self.next_number, bundle=bundle, records=older)
        return advanced._keeping(Record(self.number, leaving, self.bundle))

    def _keeping(self, record: Record) -> Self:
        # Counted apart, so that a run of failures cannot push out what one could roll back to.
        records = sorted([record, *self.records], key=lambda each: -each.number)
        kept = [each for each in records if each.bundle][:RETAINED]
        kept += [each for each in records if not each.bundle][:RETAINED]
        return replace(self, records=tuple(each for each in records if each in kept))
