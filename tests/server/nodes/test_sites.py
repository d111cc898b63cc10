"""Nodes whose data was prepared apart."""

import shutil

import pytest

import fedpace
from fedpace.common.errors import InputError
from tests.support import memory
from tests.support.helpers import record


@pytest.fixture
def site(tmp_path):
    def prepared(name, start=0, columns=("pulse", "sleep"), classes="ab", pain="xy", **options):
        table = {column: [(start + n) / 20 for n in range(12)] for column in columns}
        table |= {"pain": list(pain) * 6, "label": (list(classes) * 6)[:12]}
        options = options if "like" in options else {"scale": "none"} | options
        return memory.node(fedpace.prepare(table, tmp_path / name, users=2, **options).path, name)

    return prepared


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": ("sleep", "pulse")}, r"columns are in another order, \['pulse', 'sleep'"),
        ({"columns": ("pulse", "steps")}, r"only the first has \['sleep'\] and only the second"),
        ({"classes": "abc"}, r"of the classes, only the second has \['c'\].*--labels"),
        ({"pain": "xz"}, "of the categories of 'pain'"),
        ({"scale": "standard"}, "only one is scaled"),
        ({"user_prefix": ""}, "different data under the user id '0' and 1 more.*--user-prefix"),
    ],
)
def test_what_differs_is_named(quick, site, options, cause):
    nodes = [site("one"), site("two", start=5, **{"user_prefix": "two-"} | options)]
    with pytest.raises(InputError, match=f"nodes one and two hold .*{cause}"):
        quick({"rounds": 1}, nodes)


def test_sites_that_were_scaled_apart_are_told_of_like(quick, site):
    nodes = [site("one", scale=None), site("two", start=5, user_prefix="two-", scale=None)]
    with pytest.raises(InputError, match=r"other means and spreads.*--like"):
        quick({"rounds": 1}, nodes)


def test_sites_that_match_bring_all_their_samples(quick, site, tmp_path):
    first = site("one", labels="a,b,c", scale="standard")
    second = site("two", 5, ("sleep", "pulse"), "bc", like=tmp_path / "one", user_prefix="two-")
    dataset = record(quick({"rounds": 1}, [first, second]))["dataset"]
    assert (dataset["users"], dataset["train_samples"] + dataset["test_samples"]) == (4, 24)


def test_a_copy_of_a_dataset_holds_the_same_users(quick, site, tmp_path):
    nodes = [site("one"), memory.node(shutil.copytree(tmp_path / "one", tmp_path / "copy"), "two")]
    assert record(quick({"rounds": 1}, nodes))["dataset"]["users"] == 2
