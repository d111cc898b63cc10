"""Finding nodes that hold different samples under one user id, without seeing a digest of any."""

from dataclasses import dataclass

import numpy as np

from fedpace.common.data.user_lists import Indices, as_bits
from fedpace.common.errors import InputError
from fedpace.common.protocol.handshake import CompareRequest, CompareResponse
from fedpace.common.protocol.messages import Request
from fedpace.server.nodes.lobby import Holders, SilentNodeError
from fedpace.server.nodes.sharding import UNASSIGNED, ShardAssignment

# To name a user that differs, the shared users are compared in so many groups at a time.
GROUPS = 256


@dataclass(frozen=True)
class Comparison:
    """Compares each user's data with that of its first holder, unless both read the same files."""

    holders: Holders
    assignment: ShardAssignment

    def clashing_sites(self) -> set[str]:
        """Return the sites that disagree with another about a user id, which is theirs to choose.
        Raise InputError if other nodes do."""
        infos, sites = self.holders.infos, set[str]()
        first, stamps = np.full(len(self.assignment.users), UNASSIGNED), set[object]()
        for holder, held in enumerate(self.assignment.held):
            # One site could copy another's stamp, so between sites it proves nothing.
            if (stamp := (infos[holder].site, infos[holder].data_stamp)) in stamps:
                continue
            stamps.add(stamp)
            for other in sorted(set(first[held].tolist()) - {UNASSIGNED}):
                if self._differing((other, holder), shared := held[first[held] == other], 1):
                    if len(pair := {site for n in (other, holder) if (site := infos[n].site)}) < 2:
                        raise self._clash((other, holder), shared)
                    sites |= pair
            first[held[first[held] == UNASSIGNED]] = holder
        return sites

    def _clash(self, pair: tuple[int, int], shared: Indices) -> InputError:
        groups = self._differing(pair, shared, GROUPS) or [shared]
        more = f" and {'at least ' * (len(shared) > GROUPS)}{len(groups) - 1:,} more" * bool(
            groups[1:]
        )
        while len(groups[0]) > 1:
            groups = self._differing(pair, groups[0], GROUPS) or [groups[0][:1]]
        first, second = sorted(self.holders.infos[holder].name for holder in pair)
        return InputError(
            f"The nodes {first} and {second} hold different data under the user id "
            f"{self.assignment.users[groups[0][0]]!r}{more}. Prepare each site's data with a "
            "--user-prefix of its own, or give each site its own credentials."
        )

    def _differing(self, pair: tuple[int, int], users: Indices, count: int) -> list[Indices]:
        """Split the users into up to so many groups, and return those whose data differs."""
        groups = np.array_split(users, min(count, len(users)))
        bits = (as_bits(np.isin(self.assignment.held[holder], users)) for holder in pair)
        once = self._ask(pair, [CompareRequest(users=each, groups=len(groups)) for each in bits])
        ours, theirs = self._ask(pair, [CompareRequest(points=each) for each in reversed(once)])
        return [group for group, a, b in zip(groups, ours, theirs, strict=True) if a != b]

    def _ask(self, pair: tuple[int, int], tasks: list[CompareRequest]) -> list[list[bytes]]:
        responses, found = self.holders.ask(list(zip(pair, map(Request, tasks), strict=True))), []
        for holder, task, response in zip(pair, tasks, responses, strict=True):
            assert isinstance(response.content, CompareResponse)
            if len(response.content.points) != task.groups + len(task.points):
                raise SilentNodeError(holder)
            found.append(response.content.points)
        return found
