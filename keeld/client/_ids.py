"""Ids: those that go into a path, and those that make a write safe to repeat."""

from urllib.parse import quote
from uuid import UUID, uuid4

from keeld.client._cluster import as_uuid

Id = UUID | str


def session_path(session: Id) -> str:
    return f"/v1/sessions/{as_uuid(session, 'session')}"


def segment(name: str) -> str:
    # A bare "." or ".." would be resolved as part of the path.
    return quote(name, safe="").replace(".", "%2E")


def or_new(key: str | None) -> str:
    return str(uuid4()) if key is None else key
