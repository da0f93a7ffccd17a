import json
import os
import stat
import subprocess
import sys

import pytest

from keeld.errors import StartupError
from keeld.state import StateDir, write_private

HOLDER = """
import os, pathlib, sys
from keeld.state import StateDir

with StateDir.open(pathlib.Path(sys.argv[1])):
    os.system("echo held; exec cat")  # a child that gets all it can inherit
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def identity(path):
    with StateDir.open(path) as state:
        return state.identity


def test_each_directory_has_a_lasting_identity_of_its_own(tmp_path):
    assert identity(tmp_path / "a") == identity(tmp_path / "a") != identity(tmp_path / "b")
    stored = json.loads((tmp_path / "a/state.json").read_text())
    assert stored == {"format": 1, "identity": str(identity(tmp_path / "a"))}


def test_everything_it_makes_is_private(tmp_path):
    with StateDir.open(tmp_path / "new/state") as state:
        key = state.write("pki/ca/key.pem", b"secret")
    assert key.read_bytes() == b"secret"
    assert {(path.is_dir(), mode(path)) for path in tmp_path.rglob("*")} == {
        (True, 0o700),
        (False, 0o600),
    }


def test_an_existing_directory_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o755)  # it may be a directory that others need
    identity(tmp_path)
    assert mode(tmp_path) == 0o755


def test_a_read_gives_the_last_write(tmp_path):
    with StateDir.open(tmp_path) as state:
        assert state.read("sub/token") is None
        state.write("sub/token", b"the longer one")
        state.write("sub/token", b"short")
        assert state.read("sub/token") == b"short"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_private(tmp_path / "key", b"old")
    with pytest.raises(TypeError):
        write_private(tmp_path / "key", "not bytes")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"key": b"old"}


def test_the_lock_names_its_holder_and_ends_with_it_though_its_child_lives(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        for _ in range(2):  # a refusal does not disturb the record
            with pytest.raises(StartupError, match=rf"in use by process {holder.pid}\."):
                identity(tmp_path)
        holder.kill()
        holder.wait()
        os.write(holder.stdin.fileno(), b"still here\n")
        assert holder.stdout.readline() == b"still here\n"
        assert identity(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2, "identity": {"new": "shape"}}', "has format 2, from a newer keeld"),
        (b"", "is damaged"),
        (b"\xff\x00", "is damaged"),
        (b'{"format": 1}', "is damaged.*identity"),
        (b'{"format": 1, "identity": "me"}', "is damaged.*UUID"),
    ],
)
def test_an_unreadable_state_file_is_named_and_left_alone(tmp_path, content, message):
    (tmp_path / "state.json").write_bytes(content)
    with pytest.raises(StartupError, match=rf"state\.json {message}"):
        identity(tmp_path)
    assert (tmp_path / "state.json").read_bytes() == content


def test_a_file_in_the_way_is_refused_with_the_key_to_change(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"file/state.*node\.state_dir"):
        identity(tmp_path / "file/state")


def test_the_callers_own_errors_pass_through(tmp_path):
    with pytest.raises(ConnectionError), StateDir.open(tmp_path):
        raise ConnectionError
