"""The pieces of secure aggregation, each against an independent source."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import chisquare, hypergeom

from fedpace.common.config.settings import to_config
from fedpace.common.errors import FinalError
from fedpace.common.secure import shamir, totals
from fedpace.common.secure.primitives import KeyPair
from fedpace.server.aggregation.secure_graph import Graph


def graph(nodes, **keys):
    config = to_config({"privacy.secure_aggregation": True} | keys)
    return Graph(config, 1, {f"u{user}": node for user, node in enumerate(nodes)})


@pytest.mark.parametrize(
    ("users", "expected"), [(100, (16, 6)), (1000, (36, 19)), (10_000, (42, 22))]
)
def test_the_parameters_are_those_of_federated_compute(users, expected):
    found = graph(range(users))
    assert (found.neighbours, found.threshold) == expected
    assert {len(holders) for holders in found.holders.values()} == {expected[0] + 1}


@pytest.mark.parametrize(
    ("nodes", "keys", "colluders", "dropouts"),
    [
        (range(1000), {"privacy.colluders": 0.2, "privacy.dropouts": 0.3}, 200, 300),
        (range(1000), {"stragglers.share": 0.5}, 50, 500),
        ([user % 8 for user in range(1000)], {}, 125, 125),
    ],
)
def test_the_chances_of_a_leak_and_a_failure_are_as_stated(nodes, keys, colluders, dropouts):
    found = graph(nodes, **keys)
    assert 36 < found.neighbours < 999
    assert 1000 * hypergeom.sf(found.threshold - 1, 1000, colluders, found.neighbours) < 2**-41
    assert (
        1000 * hypergeom.cdf(found.threshold - 1, 1000, 1000 - dropouts, found.neighbours) < 2**-20
    )


def test_neither_of_two_sites_reaches_the_threshold():
    found = graph([0] * 60 + [1] * 40)
    assert all(
        sum(int(n[1:]) < 60 for n in each) < found.threshold for each in found.holders.values()
    )


def times(a, b):
    """A product in the field, by shifts."""
    product = 0
    for bit in reversed(range(16)):
        product = product << 1 ^ (0x1100B if product >> 15 else 0) ^ (a if b >> bit & 1 else 0)
    return product


def test_shares_of_a_known_polynomial_give_its_constant():
    def at(x):
        return 0xBEEF ^ times(0x1234, x) ^ times(0xFFFF, times(x, x))

    assert shamir.combine({x: at(x).to_bytes(2, "little") for x in (1, 77, 65535)}) == b"\xef\xbe"


@pytest.mark.parametrize(("threshold", "count"), [(1, 1), (2, 2), (6, 17), (100, 300)])
def test_a_threshold_of_shares_gives_the_secret_and_fewer_do_not(threshold, count):
    rng = random.Random(count)
    for secret in (bytes(16), rng.randbytes(16)):
        shares = rng.sample(list(enumerate(shamir.split(secret, threshold, count), 1)), threshold)
        assert shamir.combine(dict(shares)) == secret
        assert threshold == 1 or shamir.combine(dict(shares[1:])) != secret


def test_a_share_of_a_constant_secret_is_uniform():
    share = np.frombuffer(shamir.split(bytes(2**16), 2, 3)[2], np.uint8)
    assert chisquare(np.bincount(share, minlength=256)).pvalue > 1e-9


def test_masked_totals_add_up_exactly_and_no_subset_does():
    keys = [KeyPair(bytes([node]) * 16) for node in (0, 1, 1, 2, 1)]
    rows = [[1e30, -0.1, 1.0], [1e-20, -7.0, math.inf], [-1e30, 0.0, 2.0], [3.0, 0.3, 0], [0, 0, 0]]
    parts = [
        totals.encode(
            totals.Totals(np.array([n, 0], np.uint32), list(map(totals.exact, row))), *how
        )
        for n, (row, *how) in enumerate(
            zip(rows, keys, totals.masks_for([k.public for k in keys]), strict=True)
        )
    ]
    counts, numbers = totals.decode(parts, 2)
    exact = [sum(Fraction(row[column]) for row in rows) * 2**149 for column in (0, 1)]
    assert (counts.tolist(), numbers) == ([10, 0], [*exact, None])
    for chosen in range(1, 2**5 - 1):
        assert totals.decode([p for n, p in enumerate(parts) if chosen >> n & 1], 2).counts[1]


def test_a_graph_that_would_take_hours_is_refused():
    with pytest.raises(FinalError, match="more than 1,000 neighbours"):
        graph([0, 1] * 5000)
