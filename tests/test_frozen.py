import copy
import dataclasses
import pickle

import pytest

from tuiwatch.model.gpu import Survivor, Xid
from tuiwatch.model.job import Place


def test_a_record_behaves_as_a_frozen_dataclass():
    place = Place("train.py", 42)
    assert place == Place("train.py", 42) != dataclasses.replace(place, code="x")
    assert len({place, copy.deepcopy(place), pickle.loads(pickle.dumps(place))}) == 1
    assert Xid(1, 2) != Survivor(1, 2) and Xid(1, 2) != (1, 2)
    assert repr(place) == "Place(file='train.py', line=42, function='', code='')"
    with pytest.raises(dataclasses.FrozenInstanceError):
        place.line = 43
