"""A throw-away PostgreSQL server on loopback, and ports for other servers."""

import fcntl
import itertools
import os
import random
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from keeld.store.binaries import find_binaries, unprivileged_account

binaries = cache(find_binaries)

SETTINGS = """
listen_addresses = '127.0.0.1'
port = {port}
unix_socket_directories = ''
max_connections = 300
dynamic_shared_memory_type = mmap
"""
HASTY = "fsync = off\nfull_page_writes = off\n"

# Its input ends when the test process does, even by SIGKILL.
JANITOR = 'read -r _; "$1" stop --mode=immediate -D "$2/data"; rm -rf "$2"'


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.port = free_port()
        self._names = (f"test_{n}" for n in itertools.count(1))
        self._options = {"cwd": "/", "env": _environment(), "start_new_session": True}
        if os.geteuid() == 0:
            account = unprivileged_account()
            os.chown(directory, account.pw_uid, account.pw_gid)
            self._options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    @classmethod
    @contextmanager
    def start(cls, durable=False):
        # Root's own TMPDIR may be closed to the server's account.
        parent = "/tmp" if os.geteuid() == 0 else None
        self = cls(Path(tempfile.mkdtemp(prefix="keeld-test-", dir=parent)))
        with subprocess.Popen(
            ["sh", "-c", JANITOR, "janitor", binaries() / "pg_ctl", self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **self._options,
        ):
            self._run("initdb", "-U", "keeld", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
            with (self.directory / "data/postgresql.conf").open("a") as file:
                file.write(SETTINGS.format(port=self.port) + ("" if durable else HASTY))
            self.resume()
            yield self

    @property
    def pid(self):
        return int((self.directory / "data/postmaster.pid").read_text().split()[0])

    def url(self, database="postgres"):
        return f"postgresql://keeld@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """The URL of a new, empty database."""
        name = next(self._names)
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def stop(self, mode="fast"):
        """`immediate` is a crash: the next start has to recover."""
        self._run("pg_ctl", "stop", f"--mode={mode}")

    def resume(self):
        """Start the stopped server on the same port, and wait until it accepts connections."""
        self._run("pg_ctl", "start", "--log", self.directory / "log")

    def _run(self, program, *arguments):
        _output([binaries() / program, "-D", self.directory / "data", *arguments], **self._options)


def sql(url, statement):
    """The rows of a statement's result, as psql prints them. NULL is the empty string."""
    field, record = "\x1f", "\x1e"
    flags = ["-XqAt", "-v", "ON_ERROR_STOP=1", "-F", field, "-R", record]
    output = _output(
        [binaries() / "psql", *flags, "-d", url, "-c", statement],
        env=_environment() | {"PGCLIENTENCODING": "UTF8", "PGCONNECT_TIMEOUT": "30"},
    )
    return [row.split(field) for row in output.removesuffix("\n").split(record)] if output else []


def free_port():
    """A loopback port that no other test process gets, and no outgoing connection takes."""
    return next(_ports)


def _reserve_ports():
    ephemeral = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text()
    low, high = map(int, ephemeral.split())
    ports = [port for port in range(15000, 65536) if not low <= port <= high]
    # A port is reserved by a lock on that byte of this file, which lasts as long as the process.
    ledger = os.open(f"/tmp/keeld-test-ports-{os.geteuid()}", os.O_RDWR | os.O_CREAT, 0o600)
    for port in random.SystemRandom().sample(ports, len(ports)):
        try:
            fcntl.lockf(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        yield port


_ports = _reserve_ports()


def _environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


def _output(command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0].name} failed: {done.stderr.decode()}")
    return done.stdout.decode()
