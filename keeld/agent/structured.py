"""Structured output. The schema is a client's, so checking against it must be bounded in time."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import regex
import trio
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from keeld.errors import Invalid

MAX_SCHEMA_BYTES = 64 << 10
TIME_LIMIT = 1.0


async def check_schema(schema: dict[str, Any]) -> None:
    encoded = msgspec.json.encode(schema)
    if len(encoded) > MAX_SCHEMA_BYTES:
        raise Invalid("`outputSchema` is larger than 64 KiB")
    if b'"patternProperties":' in encoded:  # several keywords match these, with no time limit
        raise Invalid("`outputSchema` may not use patternProperties")
    try:
        await trio.to_thread.run_sync(Draft202012Validator.check_schema, schema)
    except (SchemaError, RecursionError) as error:
        reason = error.message if isinstance(error, SchemaError) else "it is nested too deeply"
        raise Invalid(f"`outputSchema` is not a valid JSON Schema: {reason[:300]}") from None


async def parse_output(text: str, schema: dict[str, Any]) -> msgspec.Raw:
    """The reply as JSON. Raises `Invalid` unless it is what the schema describes."""
    try:
        value = msgspec.json.decode(text.strip().removeprefix("```json").strip("`"))
        await trio.to_thread.run_sync(_validate, value, schema)
        return msgspec.Raw(msgspec.json.encode(value))
    except msgspec.DecodeError as error:
        problem = f"it is not JSON ({error})"
    except ValidationError as error:
        problem = f"at {error.json_path}, {error.message}"
    except Unresolvable:
        problem = "the schema has a $ref that leads nowhere within it"
    except (TimeoutError, RecursionError, regex.error):
        problem = "it could not be checked within the limits"
    raise Invalid(f"the reply does not fit outputSchema: {problem[:500]}")


def _validate(value: object, schema: dict[str, Any]) -> None:
    deadline = time.monotonic() + TIME_LIMIT

    def pattern(_: object, wanted: str, text: object, __: object) -> Iterator[ValidationError]:
        if isinstance(text, str) and not regex.search(wanted, text, timeout=TIME_LIMIT):
            yield ValidationError(f"{text!r} does not match {wanted!r}")

    def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def check(*arguments: object) -> Any:
            if time.monotonic() > deadline:
                raise TimeoutError
            return keyword(*arguments)

        return check

    keywords = {**Draft202012Validator.VALIDATORS, "pattern": pattern}
    bounded = validators.extend(  # type: ignore[no-untyped-call]
        Draft202012Validator, {name: timed(keyword) for name, keyword in keywords.items()}
    )
    # An empty registry: by default, jsonschema would fetch a $ref from the network.
    bounded(_without_dialects(schema), registry=Registry()).validate(value)


def _without_dialects(schema: Any) -> Any:
    """A `$schema` would switch back to a stock validator, which has no time limit."""
    if isinstance(schema, list):
        return [_without_dialects(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_dialects(item)
        for key, item in schema.items()
        if not (key == "$schema" and isinstance(item, str))
    }
