"""Values that are none of a field's choices."""

import pytest

from poold.domain import codec
from poold.domain.errors import PoolError
from poold.models.instance import InstanceReport


@pytest.mark.parametrize("read", [codec.read, codec.read_strictly])
@pytest.mark.parametrize(
    "fields", [{"status": "PAUSED"}, {"status": None}, {"sleep_level": 7}, {"sleep_level": [1]}, {"holdup": True}]
)
def test_an_unknown_value_is_refused_with_the_known_ones(read, fields):
    with pytest.raises(PoolError, match=f"{next(iter(fields))} must be one of ('STARTING', 'RUNNING'|0, 1), "):
        read(fields, InstanceReport)
