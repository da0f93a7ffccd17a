"""`keeld pki`: make, list and revoke certificates."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from keeld.cli.options import authority_directory
from keeld.cli.terminal import table
from keeld.config.control import ROLES
from keeld.errors import StartupError
from keeld.pki import AUTHORITY_DAYS, DAYS, Authority, Pair

_LIFETIME = click.IntRange(1, 36500)
_days = click.option(
    "--days",
    type=_LIFETIME,
    default=DAYS,
    show_default=True,
    help="How long it is valid. It never outlasts the authority.",
)
_renew = click.option(
    "--renew", is_flag=True, help="Replace the files. The old certificate stays valid."
)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        remedy = "run this as root, or check --dir"
        raise click.ClickException(f"{error}; {remedy}") from None


@click.group()
def pki() -> None:
    """Make, list and revoke the certificates of nodes and operators."""


@pki.command()
@authority_directory
@click.option("--days", type=_LIFETIME, default=AUTHORITY_DAYS, show_default=True)
def ca(directory: Path, days: int) -> None:
    """Make a certificate authority, with an empty revocation list."""
    with file_errors():
        authority = Authority.create(directory, days)
    _show(Pair(authority.cert_file, authority.key_file))
    click.echo(f"revocations: {authority.crl_file}")


@pki.command()
@click.argument("name")
@click.option(
    "--host",
    "hosts",
    multiple=True,
    help="A further DNS name or IP address by which the node is reached. Repeatable.",
)
@_days
@_renew
@authority_directory
def node(name: str, hosts: tuple[str, ...], days: int, renew: bool, directory: Path) -> None:
    """Make the certificate of the host NAME. It is valid for loopback too.

    With --renew, it keeps the names of the certificate that it replaces, unless --host is given.
    """
    with file_errors():
        authority = Authority(directory)
        kept = authority.hosts(name) if renew and not hosts else []
        _show(authority.node(name, [*node_hosts(name, hosts), *kept], days, renew=renew))


@pki.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), required=True)
@_days
@_renew
@authority_directory
def client(name: str, role: str, days: int, renew: bool, directory: Path) -> None:
    """Make a certificate for a person or a program. The audit stream calls them NAME."""
    with file_errors():
        _show(Authority(directory).client(name, role, days, renew=renew))


@pki.command("list")
@authority_directory
def list_(directory: Path) -> None:
    """List every certificate that the authority has signed."""
    with file_errors():
        issued = Authority(directory).issued()
    rows = [("NAME", "KIND", "ROLE", "EXPIRES", "STATUS", "SERIAL")]
    rows += [
        (e.name, e.kind, e.role or "-", f"{e.expires:%Y-%m-%d}", e.status, e.serial) for e in issued
    ]
    click.echo("\n".join(table(rows)))


@pki.command()
@click.argument("which", metavar="NAME_OR_SERIAL")
@authority_directory
def revoke(which: str, directory: Path) -> None:
    """Revoke one certificate by its serial, or all those of a name."""
    authority = Authority(directory)
    with file_errors():
        revoked = authority.revoke(which)
    for entry in revoked:
        click.echo(f"revoked {entry.kind} {entry.name}, serial {entry.serial}")
    if not revoked:
        click.echo(f"{which} was revoked already")
    click.echo(
        "To put that in force, run `keelctl cluster renew-certs`. Or copy "
        f"{authority.crl_file} to any other hosts, "
        "then run on every node: keelctl runtime reload-certs"
    )


def node_hosts(name: str, hosts: tuple[str, ...]) -> list[str]:
    return [name, *hosts, "localhost", "127.0.0.1", "::1"]


def _show(pair: Pair) -> None:
    click.echo(f"certificate: {pair.cert_file}\nkey:         {pair.key_file}")
