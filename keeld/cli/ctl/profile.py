"""The file that holds keelctl's connection settings."""

import os
from pathlib import Path

import yaml

from keeld.config.reader import ConfigError, Reader, check_size, read_text
from keeld.config.values import Section

SYSTEM = Path("/etc/keeld/keelctl.yaml")


class Profile(Section, frozen=True):
    url: str | None = None
    password_file: Path | None = None
    admin_key_file: Path | None = None
    tenant: str | None = None
    ca_file: Path | None = None
    control_url: str | None = None
    token_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


def personal(named: Path | None) -> Profile | None:
    """The profile that the user named, or else the one at home."""
    if file := named or os.environ.get("KEELCTL_PROFILE"):
        return load(Path(file))
    config_home = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not config_home.is_absolute():  # the XDG specification says to ignore a relative one
        config_home = Path.home() / ".config"
    at_home = config_home / "keeld/keelctl.yaml"
    return load(at_home) if os.access(at_home, os.F_OK) else None


def system_wide() -> Profile | None:
    """It is commonly for administrators only, which must not stop anybody else."""
    return load(SYSTEM) if os.access(SYSTEM, os.R_OK) else None


def load(file: Path) -> Profile:
    try:
        if (root := yaml.compose(read_text(file), yaml.SafeLoader)) is None:
            return Profile()
        check_size(root)
        profile: Profile = Reader(file.absolute().parent).read(root, Profile, "")
    except ConfigError as error:
        problem = str(error)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        # Not str(error): that quotes the line, and the file may be a secret named by mistake.
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        problem = f"{place}not valid YAML; write one `key: value` a line, with no tabs"
    else:
        return profile
    raise ValueError(f"the profile {file}: {problem}")
