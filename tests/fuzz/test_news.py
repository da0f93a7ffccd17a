"""Notifications on keeld's channel, which any user of the database can send."""

import trio

from keeld.config.live import Generation, Live
from keeld.config.schema import Config
from keeld.store.model import Identity
from keeld.store.store import Store
from tests.fuzz.damage import damaged_text, fuzz
from tests.support.node import TENANT
from tests.support.store import Taker

NEWS = f"e1:2 w1:7 w1: c1:2 p1 t{TENANT} k{TENANT} x1 a1 z9 *"


@fuzz(damaged_text(NEWS))
def test_an_unreadable_item_does_not_hide_the_next(news):
    async def hear():
        store = Store(Live(Generation(1, Config())), Identity(7, "a", TENANT), "never dialled")
        store.commits.claimant = Taker(1000)
        store._hear(f"{news} h")
        assert store.outbox.stirred.is_set()

    trio.run(hear)
