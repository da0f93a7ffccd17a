"""Plugins as installed packages."""

import os
import re


def install(folder, name, source):
    """Make a distribution in `folder`, and return the environment in which a daemon finds it."""
    module, site = "plugin_" + re.sub(r"\W", "_", name), folder / "site"
    record = site / f"{module}-1.0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (site / f"{module}.py").write_text(source)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[keeld.plugins]\n{name} = {module}:plugin\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))}
