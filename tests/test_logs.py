import json
import logging

import pytest

from keeld import logs
from keeld.config.schema import Log
from keeld.config.values import Secret
from keeld.errors import StartupError

log = logging.getLogger("keeld.test")
FORGERY = "one\ntwo\x1b[2J\u2028\ud800"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    yield tmp_path / "log"
    for handler in logging.root.handlers:
        handler.close()
    logging.captureWarnings(False)
    logging.getLogger("keeld").setLevel(logging.NOTSET)


def test_a_record_is_one_json_line_with_its_fields(file):
    logs.configure(Log(file=file))
    log.info("%s", FORGERY, extra={"count": 3, "key": Secret("hunter2")})
    record = json.loads(file.read_text())
    assert (record["level"], record["message"], record["count"]) == ("info", FORGERY, 3)
    assert "hunter2" not in file.read_text()


def test_the_text_format_escapes_control_characters(file):
    logs.configure(Log(file=file, format="text"))
    log.error(FORGERY, extra={"field": FORGERY}, exc_info=ValueError(FORGERY))
    assert file.read_text().removesuffix("\n").isprintable()
    assert "ValueError" in file.read_text()


def test_libraries_stay_quiet_at_debug(file):
    logs.configure(Log(file=file, level="debug"))
    logging.getLogger("some.library").info("a header")
    log.debug("ours")
    assert json.loads(file.read_text())["message"] == "ours"


def test_a_rotated_file_is_opened_anew(file):
    logs.configure(Log(file=file))
    file.rename(file.with_suffix(".1"))
    log.info("after")
    assert "after" in file.read_text()


def test_an_unwritable_file_names_the_key(file):
    with pytest.raises(StartupError, match=r"log\.file: cannot write"):
        logs.configure(Log(file=file / "below"))
