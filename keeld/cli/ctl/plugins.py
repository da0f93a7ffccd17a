"""`keelctl plugins`."""

from msgspec.structs import asdict

from keeld.cli.ctl.command import Outcome, command, listing
from keeld.cli.layout import table
from keeld.client import Client

plugins = listing("plugins", "List a node's plugins.")


@command(plugins, "list")
def list_plugins(client: Client) -> Outcome:
    """List the plugins, and count what their hooks were told."""
    reply = client.plugins()
    rows = [
        (
            each.id,
            each.version,
            each.state,
            *map(", ".join, (each.tools, each.hooks, each.triggers)),
        )
        for each in reply.plugins
    ]
    titles = ("PLUGIN", "VERSION", "STATE", "TOOLS", "HOOKS", "TRIGGERS")
    counters = ", ".join(f"{name} {count}" for name, count in asdict(reply.hooks).items())
    return Outcome(reply, [*table([titles, *rows]), "", f"Hooks: {counters}."])
