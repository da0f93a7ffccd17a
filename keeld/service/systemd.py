"""The notify protocol of sd_notify(3). Without systemd, these do nothing."""

import os
import socket
import time
from contextlib import suppress


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        message = "\n".join(f"{name}={value}" for name, value in fields.items())
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
            name = "\0" + address[1:] if address.startswith("@") else address
            sock.sendto(message.encode(), socket.MSG_DONTWAIT, name)


def notify_reloading() -> None:
    notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)


def watchdog_seconds() -> float | None:
    """How long systemd waits for a sign of life, if it does."""
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 1e6 if ours and microseconds else None
