"""Files, kept in chunks. No connection is held from one chunk to the next."""

import hashlib
import hmac
import math
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID, uuid4

import trio

from keeld.db.database import Database
from keeld.db.pool import Outage, Row
from keeld.db.statements import SQL
from keeld.errors import Busy, NotFound, Unavailable, log_and_continue
from keeld.events import Attachment, UserMessage, decode_payload
from keeld.sessions.session import BeingErased

CHUNK = 256 * 1024
MAX_NAME = 255
MAX_TRANSFERS = 128  # on one node
MAX_TENANT_TRANSFERS = 32
UPLOAD_LEASE = timedelta(seconds=30)
SWEEP_INTERVAL = 3.0
DISCARD_TIMEOUT = 3.0  # after that, the sweep deletes the upload
UNKNOWN_TYPE = "application/octet-stream"

_MIME = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")


class NoSuchFile(NotFound):
    def __init__(self) -> None:
        super().__init__("there is no such file; check the id, or upload it again")


@dataclass(frozen=True, slots=True)
class File:
    id: UUID
    blob: UUID
    size: int
    sha256: bytes
    mime: str
    name: str
    created_at: datetime


class Upload:
    """Bytes on their way into a blob. `room` is the size past which the quota is sure to refuse."""

    def __init__(
        self, execute: Callable[..., Awaitable[list[Row]]], quota: int, room: float
    ) -> None:
        self.quota = quota
        self._room = room
        self._execute = execute
        self._unsent = bytearray()
        self.blob = uuid4()
        self.size = 0
        self.hash = hashlib.sha256()

    async def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += len(data)
        if self.size > self._room:
            raise _over_quota(self.quota)
        self._unsent += data
        if len(self._unsent) >= CHUNK:
            await self.flush()

    async def write_whole(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK):
            await self.write(data[start : start + CHUNK])

    async def flush(self) -> None:
        chunk, self._unsent = self._unsent, bytearray()
        if chunk and not await self._execute("add_chunk", self.blob, self.size - len(chunk), chunk):
            raise Outage  # which lasted so long that the blob was swept


class FileStore:
    def __init__(self, database: Database) -> None:
        self._pool = database.reading
        self._shared_secret = database.shared_secret
        self._id_key = b""
        self._connection_lock = trio.StrictFIFOLock()
        self._transfers: Counter[UUID] = Counter()
        self._uploading: set[UUID] = set()

    @contextmanager
    def transfer(self, tenant: UUID) -> Iterator[None]:
        """Count an upload or a download towards the limits on transfers."""
        if self._transfers[tenant] >= MAX_TENANT_TRANSFERS:
            raise Busy(
                f"this tenant has {MAX_TENANT_TRANSFERS} file transfers under way on this node; "
                "wait for one to end",
                retry_after=1,
            )
        if self._transfers.total() >= MAX_TRANSFERS:
            raise Busy("this node is busy with file transfers; try again shortly", retry_after=1)
        self._transfers[tenant] += 1
        try:
            yield
        finally:
            self._transfers -= Counter([tenant])  # which drops a count of zero

    @asynccontextmanager
    async def upload(self, tenant: UUID, quota: int) -> AsyncIterator[Upload]:
        """Whatever `finish` has not made a file of is gone when the block ends."""
        room = math.inf
        if quota:
            [(used, largest)] = await self._execute("measure_files", tenant)
            room = max(quota - used, largest)  # bytes that the tenant has already take no room
        upload = Upload(self._execute, quota, room)
        self._uploading.add(upload.blob)
        try:
            await self._execute("begin_blob", upload.blob, UPLOAD_LEASE)
            yield upload
        finally:
            self._uploading.remove(upload.blob)
            with trio.move_on_after(DISCARD_TIMEOUT, shield=True), suppress(Unavailable):
                await self._execute("discard_blob", upload.blob)

    async def finish(
        self,
        upload: Upload,
        tenant: UUID,
        name: str,
        mime: str,
        uploader: str | None = None,
        is_transient: bool = False,
    ) -> File:
        """If the tenant, or that end user, has these bytes already, their file is renamed.

        A transient file is always a new file, and goes when the block of its upload ends.
        """
        await upload.flush()
        self._id_key = self._id_key or (await self._shared_secret("file_ids")).encode()
        digest = upload.hash.digest()
        identity = tenant.bytes + digest + (uploader or "").encode()
        identity += upload.blob.bytes if is_transient else b""
        id = UUID(bytes=hmac.digest(self._id_key, identity, "sha256")[:16], version=4)
        row = tenant, id, upload.blob, upload.size, digest, mime, name
        terms = upload.quota, uploader, is_transient
        [(status, *file)] = await self._execute("finish_file", *row, *terms)
        if status == "full":
            raise _over_quota(upload.quota)
        if status == "erasing":
            raise BeingErased
        if status == "incomplete":
            raise Outage
        return File(*file)

    async def find(self, tenant: UUID, id: UUID, reader: str | None = None) -> File:
        """An end user finds their own uploads, and what is attached to their sessions."""
        if not (found := await self.among(tenant, [id])):
            raise NoSuchFile
        if reader and not await self.among(tenant, [id], reader):
            rows = await self._execute("inputs_naming_file", tenant, reader, str(id))
            if not any(file.file_id == str(id) for (payload,) in rows for file in _files(payload)):
                raise NoSuchFile
        return found[id]

    async def among(
        self, tenant: UUID, ids: Collection[UUID], uploader: str | None = None
    ) -> dict[UUID, File]:
        """The files with these ids that the tenant has, or that this end user has uploaded."""
        rows = await self._pool.fetch(SQL["find_files"], tenant, list(ids), uploader)
        return {row["id"]: File(*row) for row in rows}

    async def read(
        self, file: File, start: int, stop: int, take: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Hand over that part piece by piece. Raises `NoSuchFile` if it is deleted meanwhile."""
        while start < stop:
            rows = await self._execute("read_chunk", file.blob, start, stop - start)
            if not rows or not (piece := rows[0][0]):
                raise NoSuchFile
            await take(piece)
            start += len(piece)

    async def read_whole(self, file: File) -> bytes:
        pieces: list[bytes] = []

        async def take(piece: bytes) -> None:
            pieces.append(piece)

        await self.read(file, 0, file.size, take)
        return b"".join(pieces)

    async def add_conversion(self, file: File, version: int, content: bytes, image: bytes) -> None:
        await self._execute("add_conversion", file.blob, version, content, image)

    async def converted_content(self, file: File, version: int) -> bytes | None:
        rows = await self._execute("read_converted_content", file.blob, version)
        return rows[0][0] if rows else None

    async def converted_image(self, file: File, version: int) -> bytes:
        if not (rows := await self._execute("read_converted_image", file.blob, version)):
            raise NoSuchFile
        image: bytes = rows[0][0]
        return image

    async def delete(self, tenant: UUID, id: UUID, uploader: str | None = None) -> None:
        if not await self._execute("delete_file", tenant, id, uploader):
            raise NoSuchFile

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Keep this node's uploads alive, and delete the uploads that no node keeps alive."""
        task_status.started()
        while True:
            swept = False
            with log_and_continue("sweeping unfinished uploads"):
                if self._uploading:
                    await self._pool.fetch(SQL["renew_blobs"], list(self._uploading), UPLOAD_LEASE)
                swept = bool(await self._execute("sweep_blob"))
            await trio.sleep(0 if swept else SWEEP_INTERVAL)

    async def _execute(self, statement: str, *arguments: object) -> list[Row]:
        """All transfers together use one connection at a time, and leave the rest to others."""
        with trio.move_on_after(UPLOAD_LEASE.total_seconds()):
            async with self._connection_lock:
                return await self._pool.fetch(SQL[statement], *arguments)
        raise Outage


def _files(payload: str) -> tuple[Attachment, ...]:
    message = decode_payload(UserMessage.KIND, payload.encode())
    return message.files if isinstance(message, UserMessage) else ()


def plain_name(given: str) -> str:
    """Without its folders, and without what would hide or reorder text where it is shown."""
    base = re.split(r"[/\\]", given)[-1]
    return "".join(each if each.isprintable() else " " for each in base).strip()[:MAX_NAME]


def _over_quota(quota: int) -> Busy:
    return Busy(
        f"this tenant's files may take {quota} bytes (quota.fileBytes), and this one does not fit; "
        "delete some, or have the quota raised",
        retry_after=3600,
        quota="fileBytes",
    )


def plain_mime(given: str) -> str:
    mime = given.lower()
    is_curls_default = mime == "application/x-www-form-urlencoded"
    return mime if _MIME.fullmatch(mime) and not is_curls_default else UNKNOWN_TYPE
