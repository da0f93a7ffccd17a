"""The keys of `plugins`."""

from keeld.config.tools import Approval
from keeld.config.values import Section


class Plugin(Section, frozen=True):
    approval: Approval = ()
