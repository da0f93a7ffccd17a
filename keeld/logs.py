"""Structured logs. Modules use the standard `logging`, and pass their fields in `extra`."""

import json
import logging
import logging.handlers
from datetime import UTC, datetime

from keeld.config.schema import Log
from keeld.errors import StartupError

_STANDARD = {*logging.makeLogRecord({}).__dict__, "message", "asctime"}


class _Formatter(logging.Formatter):
    """One line to a record, with every control character escaped."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json or record.name == "keeld.audit.events":
            head = {"time": time, "level": level, "logger": record.name, "message": message}
            return json.dumps(head | fields, default=str)
        details = "".join(f" {k}={json.dumps(v, default=str)}" for k, v in fields.items())
        return f"{time} {level:7} {json.dumps(message)[1:-1]}{details}"


def configure(settings: Log) -> None:
    try:
        handler = (
            logging.handlers.WatchedFileHandler(settings.file)
            if settings.file
            else logging.StreamHandler()
        )
    except OSError as error:
        raise StartupError(f"log.file: cannot write {settings.file}: {error.strerror}") from None
    handler.setFormatter(_Formatter(as_json=settings.format == "json"))
    # Libraries stay at `warning`: below it they log URLs, headers and prompts.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    set_level(settings)


def set_level(settings: Log) -> None:
    logging.getLogger("keeld").setLevel(settings.level.upper())
