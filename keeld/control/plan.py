"""One operation on its way to becoming a generation, and how it is reported."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from keeld.config.reader import ConfigError, read_text
from keeld.config.schema import Config
from keeld.control import rejections
from keeld.control.history import Bundle
from keeld.wire.control import (
    ChangeRequest,
    Diff,
    EntryStatus,
    HistoryEntry,
    Operation,
    Plan,
    RejectedChange,
    RollbackRequest,
)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def read_bundle(path: Path) -> Bundle:
    try:
        is_special = path.exists() and not path.is_file()
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from None
    if is_special:  # opening a FIFO would wait for a writer
        raise ConfigError("not a regular file")
    return Bundle(str(path), read_text(path))


@dataclass
class Candidate:
    operation: Operation
    request: ChangeRequest | RollbackRequest
    actor: str
    number: int
    source: str
    requested_at_ms: int = field(default_factory=_now_ms)
    diff: Diff = field(default_factory=Diff)
    rejected: list[RejectedChange] = field(default_factory=list)
    content: tuple[Bundle, Config] | None = None
    commits: list[Callable[[], None]] = field(default_factory=list)

    @property
    def summary(self) -> str:
        if self.rejected:
            return rejections.explain(self.rejected)
        domains = [entry.domain for entry in self.diff.entries if entry.change != "unchanged"]
        summary = f"changes {', '.join(domains)}" if domains else "changes no setting"
        if isinstance(self.request, RollbackRequest):
            return f"restores generation {self.request.target_generation}; {summary}"
        return summary

    def plan(self, request: ChangeRequest, active: int) -> Plan:
        kinds = {each.kind for each in self.rejected}
        only_restart = kinds == {"restart_required"}
        return Plan(
            request,
            self.source,
            active,
            self.number,
            "rejected" if kinds else "staged",
            "restart_required" if only_restart else "rejected" if kinds else "live_reloadable",
            self.summary,
            self.diff,
            self.rejected,
        )

    def entry(self, status: EntryStatus, summary: str | None = None) -> HistoryEntry:
        return HistoryEntry(
            generation=self.number,
            operation=self.operation,
            status=status,
            config_source=self.source,
            requested_by=self.request.requested_by,
            requested_at_ms=self.requested_at_ms,
            completed_at_ms=_now_ms(),
            summary=summary or self.summary,
            diff=self.diff,
            rejected_changes=self.rejected,
            actor=self.actor,
            reason=self.request.reason,
        )
