"""The routes of files, whose bodies are not JSON."""

import hashlib
from typing import Any, BinaryIO

import httpx2

from keeld.client._cluster import Cluster, as_uuid
from keeld.client._drivers import operation
from keeld.client._errors import BadReply
from keeld.client._exchange import Call, Exchange
from keeld.client._ids import Id
from keeld.wire.files import FileView, UploadOptions

_PIECE = 4 * 2**20  # of a download: what is held in memory, and what a failure loses


class _Upload(Exchange[FileView]):
    def __init__(self, cluster: Cluster, call: Call[FileView], content: bytes) -> None:
        super().__init__(cluster, call)
        self._content = content

    def request(self) -> httpx2.Request:
        head = super().request()
        del head.headers["Content-Length"]
        return httpx2.Request(
            "POST",
            head.url,
            headers=head.headers,
            content=self._content,
            extensions=head.extensions,
        )


class _Download(Exchange[FileView]):
    """Reads the metadata, and then one range after another from whichever node answers."""

    def __init__(self, cluster: Cluster, path: str, into: BinaryIO) -> None:
        super().__init__(cluster, Call("GET", f"{path}/meta", FileView))
        self._path = path
        self._into = into
        self._hash = hashlib.sha256()
        self._offset = self._stop = 0

    def answered(self, response: httpx2.Response) -> None:
        if not self._stop or not response.is_success:
            super().answered(response)
            if not self.done:
                return
        elif len(response.content) != self._stop - self._offset:
            raise BadReply(f"{self._failover.url} did not answer with the range that was asked")
        else:
            self._failover.answered()
            self._hash.update(response.content)
            self._into.write(response.content)
        self._offset, self._stop = self._stop, min(self._stop + _PIECE, self.reply.size)
        self.done = self._offset == self.reply.size
        if self.done and self._hash.hexdigest() != self.reply.sha256:
            raise BadReply(f"the bytes of {self._path} do not have its SHA-256; discard them")
        wanted = {"Range": f"bytes={self._offset}-{self._stop - 1}"}
        self._call = Call("GET", self._path, FileView, headers=wanted)


class FileRoutes:
    @operation
    def upload(
        self: Any, content: bytes, *, name: str = "", mime: str = "application/octet-stream"
    ) -> Exchange[FileView]:
        """Store a file. The same bytes give the same id, so a repeat is harmless."""
        if not isinstance(content, bytes):  # a second try would find a file or an iterator spent
            raise TypeError(f"content must be bytes, not {type(content).__name__}")
        if not (mime.isascii() and mime.isprintable()):
            raise ValueError(f"mime must be a media type such as text/csv, not {mime!r}")
        call = Call(
            "POST",
            "/v1/files",
            FileView,
            query=UploadOptions(name),
            headers={"Content-Type": mime.strip()},
            idempotent=True,
        )
        return _Upload(self, call, content)

    @operation
    def download(self: Any, file: Id, into: BinaryIO) -> Exchange[FileView]:
        """Write the file to `into`, resuming on any node, and check its SHA-256."""
        return _Download(self, _path(file), into)

    @operation
    def file(self, file: Id) -> Call[FileView]:
        return Call("GET", f"{_path(file)}/meta", FileView)

    @operation
    def delete_file(self, file: Id) -> Call[None]:
        return Call("DELETE", _path(file), type(None))


def _path(file: Id) -> str:
    return f"/v1/files/{as_uuid(file, 'file')}"
