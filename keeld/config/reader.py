"""Turns YAML nodes into typed sections.

Working from nodes, and not from loaded values, gives every message a line and a key, finds
duplicate keys, and keeps `password: 012345` or `id: no` the text that was typed.
"""

import difflib
import os
from ipaddress import ip_address, ip_network
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from keeld.config.values import Address, Mistake, Network, Secret, Section

_EXPECTED: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    Path: "a path",
    Secret: "text, env:NAME or file:PATH",
    Address: "an IP address such as 127.0.0.1",
    Network: "a network such as 192.0.2.0/24",
}


class ConfigError(Exception):
    """A mistake in the operator's file. `key` is its dotted path, where it has one."""

    def __init__(self, problem: str, key: str = "", line: int | None = None) -> None:
        place = [f"line {line}"] if line else []
        super().__init__(": ".join([*place, *filter(None, [key]), problem]))
        self.key = key


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._yaml = yaml.SafeLoader("")

    def read(self, node: Node, kind: Any, key: str) -> Any:
        origin, args = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            return self._choice(node, [arg for arg in args if arg is not NoneType], key)
        if origin is dict:
            return {
                self._scalar(name, args[0], key): self.read(value, args[1], f"{key}.{name.value}")
                for name, value in self._pairs(node, key)
            }
        if origin is tuple:
            if not isinstance(node, SequenceNode):
                raise _error(node, key, "expected a list, such as [one, two]")
            return tuple(self.read(n, args[0], f"{key}[{i}]") for i, n in enumerate(node.value))
        if kind is Any:
            return self._json(node, key)
        if _is_section(kind):
            return self._section(node, kind, key)
        return self._scalar(node, kind, key)

    def _choice(self, node: Node, kinds: list[Any], key: str) -> Any:
        fitting = [kind for kind in kinds if _is_section(kind) == isinstance(node, MappingNode)]
        return self.read(node, (fitting or kinds)[0], key)

    def _section(self, node: Node, kind: type[Section], key: str) -> Section:
        prefix = f"{key}." if key else ""
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        values, places = {}, {}
        for name, value in self._pairs(node, key):
            if name.value not in fields:
                raise _error(name, prefix + name.value, _unknown(name.value, list(fields)))
            places[name.value] = name
            if not _is_null(value):
                values[name.value] = self.read(value, fields[name.value].type, prefix + name.value)
        for field in fields.values():
            if field.required and field.name not in values:
                raise _error(node, prefix + field.name, f"missing; give {_expected(field.type)}")
        try:
            return kind(**values)
        except Mistake as mistake:
            raise _error(
                places.get(mistake.key, node), prefix + mistake.key, str(mistake)
            ) from None

    def _pairs(self, node: Node, key: str) -> list[tuple[ScalarNode, Node]]:
        if _is_null(node):
            return []
        if not isinstance(node, MappingNode):
            raise _error(node, key, "expected keys and values, such as `name: value`")
        # An anchored mapping is visited once for each alias, so merge into a copy.
        merged = MappingNode(node.tag, [])
        seen = set()
        for name, value in node.value:
            if not isinstance(name, ScalarNode):
                raise _error(name, key, "a key must be plain text")
            if name.value in seen:
                raise _error(name, f"{key}.{name.value}".lstrip("."), "duplicate key; keep one")
            seen.add(name.value)
            if name.value == "<<":
                sources = value.value if isinstance(value, SequenceNode) else [value]
                merged.value[:0] = [p for s in reversed(sources) for p in self._pairs(s, key)]
            else:
                merged.value.append((name, value))
        return list({name.value: (name, value) for name, value in merged.value}.values())

    def _json(self, node: Node, key: str) -> Any:
        if isinstance(node, MappingNode):
            return self.read(node, dict[str, Any], key)
        if isinstance(node, SequenceNode):
            return list(self.read(node, tuple[Any, ...], key))
        return msgspec.to_builtins(self._yaml.construct_object(node))

    def _scalar(self, node: Node, kind: Any, key: str) -> Any:
        if not isinstance(node, ScalarNode):
            found = "a list" if isinstance(node, SequenceNode) else "a mapping"
            raise _error(node, key, f"expected {_expected(kind)}, got {found}")
        text: str = node.value
        if kind is Secret:
            return self._secret(node, key)
        plain = get_args(kind)[0] if get_origin(kind) is Annotated else kind
        try:
            if "\0" in text or text.encode().decode() != text:
                raise ValueError
            if kind is Path:
                return self._path(text)
            if kind is Address:
                return Address(ip_address("127.0.0.1" if text == "localhost" else text))
            if kind is Network:
                return Network(ip_network(text, strict=False))
            if plain in (int, float):  # YAML would read 010 as eight, and 1:30 as ninety
                return msgspec.convert(plain(text), kind)
            if plain is bool:
                return self._yaml.bool_values[text.lower()]
            return msgspec.convert(text.lower() if get_origin(kind) is Literal else text, kind)
        except (ValueError, KeyError, msgspec.ValidationError):
            # A URL that is refused for its credentials must not be repeated.
            shown = "" if "@" in text or "?" in text else f", got {text[:80]!r}"
            raise _error(node, key, f"expected {_expected(kind)}{shown}") from None

    def _secret(self, node: ScalarNode, key: str) -> Secret:
        source, _, name = node.value.partition(":")
        name = name.strip()
        if source == "env":
            value = os.environ.get(name, "").strip()
        elif source == "file":
            try:
                value = self._path(name).read_text("utf-8-sig").strip()
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
                raise _error(node, key, f"cannot read {self._path(name)}: {reason}") from None
        else:
            value = node.value.strip()
        # An empty password turns authentication off, which must never happen by accident.
        if not value and source in ("env", "file"):
            raise _error(node, key, f"{source}:{name} is unset or empty")
        if not value.isprintable():
            raise _error(node, key, "a secret must be one line of printable text")
        return Secret(value)

    def _path(self, text: str) -> Path:
        if not text:
            raise ValueError
        return self._folder / os.path.expanduser(text)  # noqa: PTH111 (it never raises)


def _error(node: Node, key: str, problem: str) -> ConfigError:
    return ConfigError(problem, key, node.start_mark.line + 1)


def _is_null(node: Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _expected(kind: Any) -> str:
    if get_origin(kind) is Annotated:
        return str(get_args(kind)[1].description)
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    return _EXPECTED.get(kind, "a value")


def _unknown(name: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        return f"unknown key; did you mean {close[0]}?"
    return "unknown key; the keys here are " + ", ".join(known)
