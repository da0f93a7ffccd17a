"""`keelctl director`."""

from itertools import chain

import click

from keeld.cli.ctl import director_report as report
from keeld.cli.ctl.command import Commands, Outcome, checked_name, checked_text
from keeld.cli.ctl.director_connection import connect, director_options
from keeld.cli.ctl.exits import Exit
from keeld.client._director import DirectorClient
from keeld.wire.director import MapQuery, Move, NewBackend

PORT = click.IntRange(1, 65535)
VHOSTS = click.IntRange(0, 10_000)


@click.group()
@director_options
def director() -> None:
    """Inspect and steer the ring: its backends, users and members.

    \b
    Exit codes: 0 done, 1 rejected or unhealthy, 2 usage, 5 denied, 6 unreachable.
    """


@director.group()
@director_options
def backends() -> None:
    """Where users are sent. BACKEND is a name, or else stands for all backends on an IP."""


@director.group()
@director_options
def users() -> None:
    """Move or kick a user. For a session, USER is its routing key."""


@director.group()
@director_options
def ring() -> None:
    """The members of the ring."""


command = Commands(connect, director_options)
backend_argument = click.argument("backend", type=checked_name)
user_argument = click.argument("user", type=checked_name)


@command(director, "status")
def status(client: DirectorClient) -> Outcome:
    """Show the backends and the peers."""
    reply = client.status()
    return Outcome(reply, report.status(reply))


@command(director, "dump")
def dump(client: DirectorClient) -> Outcome:
    """Show the backends, the peers and every pin."""
    reply = client.dump()
    return Outcome(reply, chain(report.status(reply), [""], report.pins(reply.users)))


@command(director, "map")
@click.option("--user", type=checked_name, metavar="USER", help="Say where this user goes.")
@click.option(
    "--tag", type=checked_name, metavar="TAG", help="Look only among backends with this tag."
)
@click.option("--pin", is_flag=True, help="Keep the user there.")
def map_users(client: DirectorClient, user: str | None, tag: str | None, pin: bool) -> Outcome:
    """List the pins, or look up one user."""
    if user:
        at = client.lookup(MapQuery(user, tag, pin))
        tagged = f", tag {at.tag}" if at.tag else ""
        return Outcome(at, [f"{at.user} goes to {at.backend}, port {at.port}{tagged}"])
    if tag or pin:
        raise click.UsageError("--tag and --pin are about one user; add --user")
    reply = client.pins()
    return Outcome(reply, report.pins(reply.users))


@command(backends, "list")
def list_backends(client: DirectorClient) -> Outcome:
    """List the backends."""
    reply = client.backends()
    return Outcome(reply, report.backends(reply.backends))


@command(backends, "add")
@click.argument("ip", type=checked_name)
@click.option("--port", type=PORT, required=True)
@click.option(
    "--tag", type=checked_text, default="", metavar="TAG", help="Each tag is a ring of its own."
)
@click.option("--vhosts", type=VHOSTS, default=0, help="Its weight; by default 100.")
def add_backend(client: DirectorClient, ip: str, port: int, tag: str, vhosts: int) -> Outcome:
    """Add a backend, or replace the one that was added with this IP."""
    return Outcome(client.add_backend(NewBackend(ip, port, tag, vhosts)), [f"Added {ip}."])


@command(backends, "update")
@backend_argument
@click.option("--vhosts", type=VHOSTS, required=True, help="Its weight.")
def update_backend(client: DirectorClient, backend: str, vhosts: int) -> Outcome:
    """Change a backend's weight."""
    return Outcome(client.update_backend(backend, vhosts), [f"Updated {backend}."])


@command(backends, "remove")
@backend_argument
def remove_backend(client: DirectorClient, backend: str) -> Outcome:
    """Remove a backend and its pins."""
    return Outcome(client.remove_backend(backend), [f"Removed {backend}."])


@command(backends, "up")
@backend_argument
def mark_up(client: DirectorClient, backend: str) -> Outcome:
    """Undo a down or a flush."""
    return Outcome(client.mark_up(backend), [f"Marked {backend} up."])


@command(backends, "down")
@backend_argument
def mark_down(client: DirectorClient, backend: str) -> Outcome:
    """Send nothing new to a backend. What it is running finishes."""
    return Outcome(client.mark_down(backend), [f"Marked {backend} down."])


@command(backends, "flush")
@backend_argument
def flush(client: DirectorClient, backend: str) -> Outcome:
    """Mark a backend down and move its work away. `all` flushes every backend."""
    return Outcome(client.flush(backend), [f"Flushed {backend}; down until `backends up`."])


@command(users, "move")
@user_argument
@click.option("--backend", type=checked_name, metavar="IP:PORT", help="Where to; a name will do.")
@click.option("--ip", type=checked_name, metavar="IP", help="With --port, in place of --backend.")
@click.option("--port", type=PORT)
def move(
    client: DirectorClient, user: str, backend: str | None, ip: str | None, port: int | None
) -> Outcome:
    """Pin a user to a backend, whatever the hash says."""
    if (ip or port) if backend else not (ip and port):
        raise click.UsageError("give either --backend, or --ip and --port")
    reply = client.move(user, Move(backend or "", ip or "", port or 0))
    return Outcome(reply, [f"Moved {user} to {backend or f'{ip}, port {port}'}."])


@command(users, "kick")
@user_argument
def kick(client: DirectorClient, user: str) -> Outcome:
    """Drop a user's pin, and end their streams on every node."""
    return Outcome(client.kick(user), [f"Kicked {user}."])


@command(ring, "status")
@click.option("--all", "everyone", is_flag=True, help="Compare all views; exit 1 if unhealthy.")
def ring_status(client: DirectorClient, everyone: bool) -> Outcome:
    """Show the ring as one node sees it, or as all do."""
    if everyone:
        found = client.topology()
        return Outcome(found, report.topology(found), Exit.OK if found.healthy else Exit.REJECTED)
    view = client.ring()
    return Outcome(view, report.ring(view))


@command(ring, "add")
@click.argument("addr", type=checked_name)
def add_peer(client: DirectorClient, addr: str) -> Outcome:
    """Dial a peer's ring port until this node restarts. To keep it, see director.peers."""
    return Outcome(client.add_peer(addr), [f"Dialling {addr}."])


@command(ring, "remove")
@click.argument("addr", type=checked_name)
def remove_peer(client: DirectorClient, addr: str) -> Outcome:
    """Keep a peer out of the ring until it is added again or restarts."""
    return Outcome(client.remove_peer(addr), [f"Removed {addr}."])
