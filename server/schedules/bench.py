"""Training the trips whose order is known beforehand. A result is a function of its task, so work
that will be due soon starts at once, and every core is busy even if a step takes only one user."""

from collections.abc import Iterator
from itertools import chain, islice

from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds.inspection import Errand, Returned
from fedpace.server.schedules.flights import PendingTrips
from fedpace.server.state import PendingTrip

# Trips in hand for each worker. Each holds a model, and users differ in size.
AHEAD = 3


class Prefetcher:
    def __init__(self, roster: NodeRegistry, workers: int) -> None:
        self._roster, self._window, self._round = roster, AHEAD * workers, 0
        self._sent: dict[tuple[int, str, int], tuple[Errand, int]] = {}
        self._unwanted: set[int] = set()

    def results(self, flights: PendingTrips, due: list[PendingTrip]) -> Iterator[Returned | None]:
        """One for each of those that end in this round, in turn. None for one that is not sent."""
        post, now = self._roster.post, flights.now
        if now.number <= self._round:
            self._discard(list(self._sent))
        self._round = now.number
        later = flights.airborne if now.number < now.config.rounds else []
        for place, flight in enumerate(due):
            if not flights.will_count(flight):
                self._discard([flight.key] if flight.key in self._sent else [])
                yield None
                continue
            self._send(flights, chain(islice(due, place, None), later))
            if flight.key not in self._sent:
                yield None
                continue
            errand, receipt = self._sent.pop(flight.key)
            while receipt not in post.replies:
                post.wait()
            yield now.inspector.judge(errand, post.replies.pop(receipt))
        for receipt in self._unwanted & post.replies.keys():
            del post.replies[receipt]
            self._unwanted.remove(receipt)

    def _send(self, flights: PendingTrips, queue: Iterator[PendingTrip]) -> None:
        users: set[str] = set()
        for place, flight in enumerate(islice(filter(flights.will_count, queue), self._window)):
            # A user's belongings are known only once its trip before has been taken in.
            must_wait = flight.user in users and flights.now.lockers
            has_room = not place or len(self._sent) < 2 * self._window
            users.add(flight.user)
            is_next = has_room and not must_wait and flight.key not in self._sent
            if is_next and (errand := flights.errand(flight)):
                self._sent[flight.key] = errand, self._roster.send(errand.request, errand.patience)

    def _discard(self, keys: list[tuple[int, str, int]]) -> None:
        self._unwanted.update(self._sent.pop(key)[1] for key in keys)
