"""A random history for each seed, and the command that tries many."""

import argparse
import sys
from random import Random

from tests.director.simulator.world import World, address

USERS = [f"user{n}" for n in range(6)]
STATIC = ["10.1.0.1", "10.1.0.2"]


def simulate(seed, size=None):
    try:
        _simulate(seed, size)
    except Exception as error:
        nodes = f" --nodes {size}" if size else ""
        error.add_note(f"To repeat: scripts/simulate --first {seed} --seeds 1{nodes}")
        raise


def _simulate(seed, size):
    random = Random(seed)
    (largest,) = random.choices([5, 12, 64], [950, 47, 3])
    drawn = random.randint(1, largest)
    addrs = [address(n) for n in range(size or drawn)]
    world = World(
        seed,
        delay=random.choice([0.001, 0.02, 0.2]),
        tick=random.choice([0.1, 0.5, 0.5, 0.5]),  # slow ticks are cheaper, and must work too
        tombstone=random.choice([5.0, 600.0]),
        pin_ttl=random.choice([10.0, 900.0]),
        wire=seed % 10 == 0,
    )
    seeds = random.sample(addrs, random.randint(1, min(3, len(addrs))))
    for addr in addrs:
        world.start(addr, seeds)
    world.run(random.uniform(0, 3))
    for step in range(random.randint(3, 15)):
        if world.nodes:
            _operate(world, random, step)
            world.run(random.uniform(0, 2 * world.delay))
        _disturb(world, random, addrs, seeds)
        world.run(random.choices([world.delay, 1, 12], [5, 4, 1])[0] * random.random())

    world.heal()
    if seeds[0] not in world.nodes:  # without one, a process that has met nobody never will
        world.start(seeds[0], seeds)
    for _ in range(3 if world.removed else 0):  # a removal may still be on its way
        world.run(15)
        for addr in sorted(world.removed & world.nodes.keys()):
            for node in world.nodes.values():
                world.call(node, "add_peer", addr)
    world.settle()

    nodes = list(world.nodes.values())
    world.operate(random.choice(nodes), "kick", "last")
    world.run(world.delay * len(nodes))
    assert [node.heard["kick", "last"] for node in nodes] == [1] * len(nodes)
    assert all(node.directory.backends[peer.addr].available for node in nodes for peer in nodes)
    for user in USERS:
        places = {node.directory.lookup(user, world.time(node)) for node in nodes}
        assert len(places) == 1 or world.pin_ttl < 60, f"{user} goes to {places}"


def _operate(world, random, step):
    node = random.choice(list(world.nodes.values()))
    user, backend = random.choice(USERS), random.choice(list(node.directory.backends))
    match random.randrange(8):
        case 0:
            world.operate(node, "add", random.choice(STATIC), 993, "", 4, at=step)
        case 1 if backend in STATIC:
            world.operate(node, "remove", backend)
        case 2:
            world.operate(node, "mark", backend, at=step, down=random.random() < 0.5)
        case 3:
            world.operate(node, "flush", backend, at=step)
        case 4:
            world.operate(node, "move", user, backend)
        case 5:
            world.operate(node, "lookup", user, pin=True)
        case _:
            world.operate(node, "kick", f"kicked{step}")


def _disturb(world, random, addrs, seeds):
    addr = random.choice(addrs)
    node = world.nodes.get(addr)
    match random.randrange(10):
        case _ if not node:
            world.start(addr, seeds)
        case 0:
            world.kill(node, reset=random.random() < 0.7)
        case 1:
            world.kill(node, reset=random.random() < 0.7)
            world.start(addr, seeds, random.choice([None, 1, node.ring.me.incarnation]))
        case 2:
            world.call(node, "leave")
            world.kill(node)
        case 3:
            world.freeze(node, random.uniform(0, 10))
        case 4:
            world.partition(random.sample(addrs, random.randint(1, len(addrs))))
        case 5:
            world.heal()
        case 6 | 7 if node.ends:
            world.break_link(random.choice(list(node.ends.values())))
        case 8 if random.random() < 0.3:
            world.remove(node, random.choice(addrs))


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description="Try the ring under faults.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many histories to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--nodes", type=int, help="the ring's size; by default the seed decides")
    options = parser.parse_args()
    failed = 0
    for seed in range(options.first, options.first + options.seeds):
        try:
            simulate(seed, options.nodes)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}", *error.__notes__, sep="\n  ", flush=True)
    print(f"{options.seeds - failed} of {options.seeds} seeds passed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
