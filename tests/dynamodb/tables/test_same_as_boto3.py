"""On moto, and briefly. `make test-ministack` compares many more on the other emulator."""

import pytest

from tests.dynamodb.tables import differential
from tests.support import count


@pytest.mark.parametrize(("version", "seeds"), [(None, [0, 1]), ("version", [2])])
def test_batches_through_tx_equal_plain_boto3_one_at_a_time(consume, monkeypatch, version, seeds):
    consume(count)
    monkeypatch.setenv("IDEMPOTENCY_TABLE", "idempotency")
    assert differential.compare(seeds, version) > 20
