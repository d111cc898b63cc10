"""What a round is like on each user's device. It all follows from the seed."""

import math
from dataclasses import dataclass

from common.config import Config, Device
from common.contents import Throttle
from common.seeding import stream
from common.workload import steps_within
from server.tables import KEPT, LedgerRow


@dataclass(frozen=True)
class Trip:
    """One user's round, from the server and back."""

    throttle: Throttle
    steps: int
    seconds: float
    drops_out: bool


class Fleet:
    def __init__(self, config: Config, devices: dict[str, Device]) -> None:
        self._config, self.devices = config, devices

    def online(self, users: list[str], number: int) -> list[str]:
        """Never nobody: the server would wait for the first to come."""
        draws = stream(self._config.seed, "availability", number).random(len(users))
        waits = draws / [self.devices[user].availability for user in users]
        present = [user for user, wait in zip(users, waits, strict=True) if wait < 1]
        return present or [users[waits.argmin()]]

    def trip(self, number: int, user: str, planned: int, bytes_down: int, bytes_up: int) -> Trip:
        device, deadline = self.devices[user], self._config.stragglers.deadline
        rng = stream(self._config.seed, "device", number, user)
        rate = device.step_rate * math.exp(device.jitter * rng.standard_normal())
        drops_out = rng.random() < device.dropout
        seconds = min(planned / rate, deadline or math.inf) * (rng.random() if drops_out else 1)
        throttle = Throttle(
            step_rate=rate,
            latency=device.latency,
            download=_link_seconds(bytes_down, device.down_mbps),
            upload=_link_seconds(bytes_up, device.up_mbps),
        )
        return Trip(throttle, min(planned, steps_within(seconds, rate)), seconds, drops_out)


def surplus(rows: dict[int, LedgerRow], wanted: int) -> list[int]:
    """The positions of usable replies that came after the first `wanted`."""
    usable = [position for position, row in rows.items() if row.status in KEPT]
    return sorted(usable, key=lambda position: (_arrival(rows[position]), position))[wanted:]


def round_seconds(config: Config, ledger: list[LedgerRow]) -> float:
    """Devices work side by side, so a round lasts until its last awaited reply."""
    kept = [row for row in ledger if row.status in KEPT]
    enough = config.fleet.over_selection and len(kept) >= config.train.clients_per_round
    waited = config.stragglers.deadline or 0.0
    arrivals = (waited if r.seconds is None else _arrival(r) for r in (kept if enough else ledger))
    return round(max(arrivals), 6)


def _arrival(row: LedgerRow) -> float:
    return (row.seconds or 0) + (row.transfer_seconds or 0)


def _link_seconds(size: int, mbps: float | None) -> float:
    return 8 * size / (1e6 * mbps) if mbps else 0.0
