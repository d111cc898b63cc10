"""What follows when two machines of a Ray cluster are not alike."""

from dataclasses import replace

import pytest

from fedpace.common.errors import InputError
from fedpace.runtimes.ray_machines import Fingerprint, compare

HEAD = Fingerprint({"dataset /data": "digest"}, "Xeon", "step")


def test_other_files_are_refused():
    with pytest.raises(InputError, match="The dataset /data differs between head and worker"):
        compare("head", HEAD, "worker", replace(HEAD, files={"dataset /data": "other"}))


def test_only_another_platform_excuses_another_trial_step(capsys):
    compare("head", HEAD, "worker", replace(HEAD, platform="EPYC"))
    assert not capsys.readouterr().err
    compare("head", HEAD, "worker", replace(HEAD, platform="EPYC", numerics_digest="other"))
    assert "replay will not be exact" in capsys.readouterr().err
    with pytest.raises(InputError, match="imports or reads"):
        compare("head", HEAD, "worker", replace(HEAD, numerics_digest="other"))
