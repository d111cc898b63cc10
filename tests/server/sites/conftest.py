import pytest

from tests.support.sites import Consortium


@pytest.fixture
def sites(tmp_path):
    return Consortium(tmp_path)
