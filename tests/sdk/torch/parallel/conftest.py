import pytest


@pytest.fixture
def sessions(connect):
    return lambda count, **options: [connect(**options) for _ in range(count)]
