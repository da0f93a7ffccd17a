"""Options that commands of both `keeld` and `keelctl` take."""

from pathlib import Path

import click

authority_directory = click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path, file_okay=False),
    default=Path("/etc/keeld/pki"),
    show_default=True,
    help="The authority's directory.",
)
