import pytest

from tests.calls.provider import Provider


@pytest.fixture
def provider():
    return Provider()
