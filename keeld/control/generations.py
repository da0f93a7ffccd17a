"""Changes the configuration in force, one operation at a time and all or nothing."""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import trio

from keeld.config.diff import changes, diff
from keeld.config.live import Generation, Live
from keeld.config.reader import ConfigError
from keeld.config.schema import Config
from keeld.control import rejections, startup
from keeld.control.history import Bundle, Ledger
from keeld.control.plan import Candidate, read_bundle
from keeld.errors import StartupError
from keeld.metrics import counter, gauge
from keeld.state import StateDir
from keeld.wire.control import (
    Activated,
    ChangeRequest,
    EntryStatus,
    GenerationHistory,
    History,
    HistoryEntry,
    Operation,
    Plan,
    Reloaded,
    RetainedGeneration,
    RollbackRequest,
    RolledBack,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Stage = Callable[[Config], Awaitable[Callable[[], None]]]

READ_TIMEOUT = 10.0
PREPARE_TIMEOUT = 30.0


@dataclass(frozen=True)
class Statistics:
    active: int = gauge("The number of the generation in force")
    activations: int = counter("Activations, reloads and rollbacks that took effect")
    rejections: int = counter("Activations, reloads and rollbacks that were refused")


class Generations:
    """`read(text, folder)` parses a file. The constructor blocks, and needs no event loop."""

    def __init__(self, file: Path, state: StateDir, read: Callable[[str, Path], Config]) -> None:
        self.file = file.absolute()
        self._state = state
        self._read = read
        self._ledger, config = startup.start(self.file, state, read)
        self._out_of_reach = startup.out_of_reach(self._ledger, config, read)
        self.live = Live(Generation(self._ledger.number, config))
        self.is_draining: Callable[[], bool] = lambda: False
        self._stages: list[Stage] = []
        self._lock = trio.Lock()
        self._activations = self._rejections = 0

    @property
    def source(self) -> Path:
        """The file that the active generation came from, and that a reload reads."""
        return Path(self._ledger.bundle.source)

    def add_stage(self, stage: Stage) -> None:
        """`stage(config)` prepares with no visible effect, or raises `StartupError`.

        It returns a commit, which must not fail, and which may never be called.
        """
        self._stages.append(stage)

    async def validate(self, request: ChangeRequest, actor: str) -> Plan:
        async with self._lock:
            candidate = await self._from_file("preview", request, actor)
            return candidate.plan(request, self._ledger.number)

    async def preview(self, request: ChangeRequest, actor: str) -> Plan:
        async with self._lock:
            candidate = await self._from_file("preview", request, actor)
            entry = candidate.entry("rejected" if candidate.rejected else "staged")
            await self._remember(self._ledger.noting(entry))
            return candidate.plan(request, self._ledger.number)

    async def activate(self, request: ChangeRequest, actor: str) -> Activated:
        async with self._lock:
            entry = await self._conclude(await self._from_file("activate", request, actor))
        number = entry.generation
        return Activated(request, number, number, "active", entry.diff, [], entry)

    async def reload(self, request: ChangeRequest, actor: str) -> Reloaded:
        async with self._lock:
            entry = await self._conclude(await self._from_file("reload", request, actor))
        return Reloaded(True, entry.generation, "active")

    async def rollback(self, request: RollbackRequest, actor: str) -> RolledBack:
        async with self._lock:
            entry = await self._conclude(await self._from_history(request, actor))
        target = request.target_generation
        return RolledBack(request, entry.generation, target, "rolled_back", entry)

    def history(self) -> History:
        ledger = self._ledger
        retained = [RetainedGeneration(ledger.number, "active", False, True)]
        for record in ledger.records:
            has_bundle, far = record.bundle is not None, record.number in self._out_of_reach
            note = "returning to it needs a restart" if far else record.note
            retained.append(
                RetainedGeneration(
                    record.number, record.status, has_bundle and not far, has_bundle, note
                )
            )
        retained.sort(key=lambda each: -each.generation)
        return History(ledger.number, retained, list(ledger.entries))

    def generation(self, number: int) -> GenerationHistory:
        history = self.history()
        for retained in history.retained_generations:
            if retained.generation == number:
                entries = [entry for entry in history.entries if entry.generation == number]
                return GenerationHistory(number, retained, entries)
        raise rejections.refusal([rejections.not_retained(number)], self._ledger.number)

    def restart_warning(self) -> str | None:
        """Says so if a restart would undo the activation of another file."""
        if self.source == self.file:
            return None
        try:
            if self._ledger.start_from(read_bundle(self.file)).reads_like(self._ledger.bundle):
                return None
        except ConfigError:
            pass
        return (
            f"generation {self._ledger.number} came from {self.source}, but a start reads "
            f"{self.file}; activate that file again afterwards, or copy it over the start-up file"
        )

    def statistics(self) -> Statistics:
        return Statistics(self._ledger.number, self._activations, self._rejections)

    async def _from_file(
        self, operation: Operation, request: ChangeRequest, actor: str
    ) -> Candidate:
        source = request.config_path or str(self.source)
        candidate = Candidate(operation, request, actor, self._ledger.next_number, source)
        self._check_moment(candidate, "expected_generation", request.expected_generation)
        try:
            path = await _off_loop(self._locate, source) if request.config_path else self.source
            if path is None:
                self._rejections += operation != "preview"
                raise rejections.refusal([rejections.out_of_bounds(source)], self._ledger.number)
            candidate.source = str(path)
            await self._stage(candidate, await _off_loop(read_bundle, path))
        except ConfigError as error:
            candidate.rejected.append(rejections.invalid(candidate.source, error))
        return candidate

    async def _from_history(self, request: RollbackRequest, actor: str) -> Candidate:
        ledger, target = self._ledger, request.target_generation
        candidate = Candidate("rollback", request, actor, ledger.next_number, str(self.source))
        expected = request.expected_active_generation
        self._check_moment(candidate, "expected_active_generation", expected)
        record = next((each for each in ledger.records if each.number == target), None)
        if target == ledger.number:
            candidate.rejected.append(rejections.already_active(target))
        elif record is None:
            candidate.rejected.append(rejections.not_retained(target))
        elif record.bundle is None:
            candidate.rejected.append(rejections.never_active(target))
        else:
            candidate.source = record.bundle.source
            try:
                await self._stage(candidate, record.bundle)
            except ConfigError as error:
                candidate.rejected.append(rejections.invalid(f"generation {target}", error))
        return candidate

    def _check_moment(self, candidate: Candidate, field: str, expected: int | None) -> None:
        if expected is not None and expected != self._ledger.number:
            candidate.rejected.append(rejections.stale(field, expected, self._ledger.number))
        if self.is_draining() and candidate.operation != "preview":
            candidate.rejected.append(rejections.draining())

    def _locate(self, config_path: str) -> Path | None:
        """The file that a caller means, unless it lies outside the permitted folders."""
        # Not Path.resolve(), which raises on a loop of links before Python 3.13.
        path = Path(os.path.realpath(self.file.parent / config_path))
        if str(path) == os.path.realpath(self.file):
            return self.file
        folders = [self.file.parent, *self.live.config.observability.control_api.config_dirs]
        if any(path.is_relative_to(os.path.realpath(folder)) for folder in folders):
            return path
        return None

    async def _stage(self, candidate: Candidate, bundle: Bundle) -> None:
        config = await _off_loop(self._read, bundle.text, bundle.folder)
        candidate.content = bundle, config
        candidate.diff = diff(self.live.config, config)
        candidate.rejected += [
            rejections.needs_restart(change)
            for change in changes(self.live.config, config)
            if change.needs_restart
        ]
        if candidate.rejected:
            return
        try:
            with trio.move_on_after(PREPARE_TIMEOUT) as patience:
                candidate.commits = [await stage(config) for stage in self._stages]
            if patience.cancelled_caught:
                raise StartupError(f"preparing took more than {PREPARE_TIMEOUT:g} s")
        except StartupError as error:
            candidate.rejected.append(rejections.unprepared(str(error)))
        if self.is_draining():  # it may have begun while we prepared
            candidate.rejected.append(rejections.draining())

    async def _conclude(self, candidate: Candidate) -> HistoryEntry:
        # From here on the disk and the memory must move together, whatever the caller does.
        with trio.CancelScope(shield=True):
            if candidate.content and not candidate.rejected:
                try:
                    return await self._switch(candidate, *candidate.content)
                except StartupError as error:
                    candidate.rejected.append(rejections.unprepared(str(error)))
            self._rejections += 1
            ledger, first = self._ledger, candidate.rejected[0]
            status: EntryStatus = "rejected"
            if first.kind == "resource_preparation_failed":
                ledger, status = ledger.failing(first.message), "failed_prepare"
            await self._remember(ledger.noting(candidate.entry(status)))
        raise rejections.refusal(candidate.rejected, self._ledger.number)

    async def _switch(self, candidate: Candidate, bundle: Bundle, config: Config) -> HistoryEntry:
        if candidate.operation == "rollback":
            ledger, entry = self._ledger.rolling_back(bundle), candidate.entry("rolled_back")
        else:
            ledger = self._ledger.activating(
                bundle, is_startup_file=bundle.source == str(self.file)
            )
            entry = candidate.entry("active")
        ledger = ledger.noting(entry)
        await trio.to_thread.run_sync(ledger.save, self._state)

        self._ledger = ledger
        self.live.activate(Generation(ledger.number, config))
        for commit in candidate.commits:
            commit()
        self._activations += 1
        log.info(
            "generation activated",
            extra={"generation": ledger.number, "source": bundle.source, "summary": entry.summary},
        )
        return entry

    async def _remember(self, ledger: Ledger) -> None:
        """Record what changed no generation. A full disk must not hide the answer."""
        self._ledger = ledger
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(ledger.save, self._state)
        except StartupError as error:
            log.warning("the history was not saved", extra={"error": str(error)})


async def _off_loop(read: Callable[..., T], *args: object) -> T:
    # A read that never returns keeps its thread, so it must not hold a shared limiter's token.
    with trio.move_on_after(READ_TIMEOUT):
        return await trio.to_thread.run_sync(
            read, *args, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
        )
    raise ConfigError(f"reading it, or a secret that it names, took more than {READ_TIMEOUT:g} s")
