import pytest


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "published"
