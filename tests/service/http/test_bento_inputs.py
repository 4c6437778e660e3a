import pickle
from pathlib import Path

import pytest

from models.errors import GyroscanError
from service.http.bento_inputs import _unpickled


def test_a_pickle_from_another_service_may_hold_only_plain_data():
    plain = pickle.dumps({"image": b"bytes", "model": None}, 5)
    assert _unpickled(plain) == (b"bytes", {"model": None})
    with pytest.raises(GyroscanError, match="only plain data"):
        _unpickled(pickle.dumps({"image": b"bytes", "model": Path()}))
    for wrong in (plain[:-3], pickle.dumps([1]), pickle.dumps({"image": 10**9})):
        with pytest.raises(GyroscanError, match="does not hold"):
            _unpickled(wrong)
