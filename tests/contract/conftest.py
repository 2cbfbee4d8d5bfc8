import pytest

from sb3_ext._registry import ALGORITHMS


@pytest.fixture(params=ALGORITHMS)
def name(request):
    """Each ``--algo`` in the table."""
    return request.param
