import pytest
from mounts import KINDS, mounted


@pytest.fixture(params=KINDS)
def hosts(request, tmp_path):
    """One mount as three hosts see it. Tests leave the last one idle, so it has cached nothing."""
    with mounted(request.param, tmp_path) as folders:
        yield folders
