"""How facts get everywhere: each event once, and repair of whatever the events missed."""

from collections import deque

from keeld.director.facts import Fact
from keeld.director.messages import Event, Part, PeerFault, batches

WINDOW = 4096  # an event that this many of its successors have overtaken is left to repair
MAX_ORIGINS = 4096
MIN_COMPARISON_GAP = 0.5


class Seen:
    """For each process, the highest seq heard and a bit for each of those just below it."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, int, int], tuple[int, int]] = {}

    def admit(self, event: Event) -> bool:
        """True the first time only."""
        origin = event.origin, event.key, event.incarnation
        top, bits = self._windows.pop(origin, (0, 0))  # and put back last: the idlest is first
        if event.seq > top:
            top, bits = event.seq, (bits << min(event.seq - top, WINDOW)) & ((1 << WINDOW) - 1)
        behind = top - event.seq
        fresh = behind < WINDOW and not bits >> behind & 1
        self._windows[origin] = top, (bits | 1 << behind if fresh else bits)
        if len(self._windows) > MAX_ORIGINS:
            del self._windows[next(iter(self._windows))]
        return fresh

    def watermark(self, addr: str, key: int) -> int | None:
        tops = (top for origin, (top, _) in self._windows.items() if origin[:2] == (addr, key))
        return max(tops, default=None)


class Repair:
    """Anti-entropy over one link: the parts to fetch from the peer, and the one it is fetching."""

    def __init__(self) -> None:
        self._gaps: dict[int, int] | None = None
        self._compared = float("-inf")
        self._answer: deque[list[Fact]] = deque()
        self.wanted: set[int] = set()
        self.fetching = False

    def compare(self, mine: list[int], theirs: list[int], now: float) -> None:
        """Digests are sums, so a lost pin leaves the same gap each time, while pins that are
        merely on their way leave a different one. Only a new link is given no second look."""
        gaps = {}
        if mine != theirs:
            pairs = enumerate(zip(mine, theirs, strict=False))
            gaps = {part: (a - b) % 2**32 for part, (a, b) in pairs if b and a != b}
        if now - self._compared >= MIN_COMPARISON_GAP:
            before = gaps if self._gaps is None else self._gaps
            self.wanted = {p for p, gap in gaps.items() if p in self.wanted or before.get(p) == gap}
            self._gaps, self._compared = gaps, now
        if 0 in gaps:  # the backends: few, and urgent
            self.wanted.add(0)

    def answer(self, facts: list[Fact]) -> None:
        if self._answer:
            raise PeerFault("asked for a part before it had received the last")
        self._answer.extend(batches(facts) if facts else [[]])

    def next_piece(self) -> Part | None:
        return Part(self._answer.popleft(), last=not self._answer) if self._answer else None
