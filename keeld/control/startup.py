"""Which generation a process starts with."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from keeld.config.diff import changes, diff
from keeld.config.reader import ConfigError, read_text
from keeld.config.schema import Config
from keeld.control.history import FORMAT, Bundle, Ledger
from keeld.control.plan import Candidate
from keeld.errors import StartupError
from keeld.state import StateDir
from keeld.wire.control import ChangeRequest

log = logging.getLogger(__name__)

Read = Callable[[str, Path], Config]


def choose(file: Path, last: Ledger | None, read: Read) -> tuple[Bundle, Config, bool]:
    """What a start would load, and whether that resumes a rollback. This changes nothing."""
    found = Bundle(str(file), read_text(file))
    bundle = last.start_from(found) if last else found
    try:
        return bundle, read(bundle.text, bundle.folder), bundle is not found
    except ConfigError as error:
        if bundle is found:
            raise
        raise StartupError(
            f"{file} was rolled back from, and the rollback's target no longer loads: {error}. "
            "Fix that, or edit the file to start from it."
        ) from None


def start(file: Path, state: StateDir, read: Read) -> tuple[Ledger, Config]:
    last = Ledger.load(state.path)
    bundle, config, resumed = choose(file, last, read)
    if last and last.bundle.reads_like(bundle):
        ledger = replace(last, bundle=bundle, retreat=last.retreat if resumed else None)
    else:
        ledger = (
            last.activating(bundle, is_startup_file=not resumed)
            if last
            else Ledger(FORMAT, 1, bundle)
        )
        candidate = Candidate("startup", ChangeRequest(), "keeld", ledger.number, bundle.source)
        if last and (previous := _parse(last.bundle, read)):
            candidate.diff = diff(previous, config)
        summary = "resumes the last rollback's target" if resumed else "starts from the file"
        ledger = ledger.noting(candidate.entry("active", summary))
    if ledger != last:
        ledger.save(state)
    if resumed:
        log.warning(
            "the file's content was rolled back from, so keeld resumes the rollback's target; "
            "edit or activate the file to use it again",
            extra={"file": str(file), "generation": ledger.number},
        )
    return ledger, config


def out_of_reach(ledger: Ledger, config: Config, read: Read) -> set[int]:
    """The retained generations that this process cannot return to without a restart."""
    return {
        record.number
        for record in ledger.records
        if record.bundle
        and (old := _parse(record.bundle, read))
        and any(change.needs_restart for change in changes(config, old))
    }


def _parse(bundle: Bundle, read: Read) -> Config | None:
    try:
        return read(bundle.text, bundle.folder)
    except ConfigError:  # a secret that it names may be gone by now
        return None
