import copy
import dataclasses
import pickle

import pytest

from tuiwatch.model.frame import Frame, GpuUse, Host
from tuiwatch.model.gpu import Driver, Survivor, Xid


def test_a_frozen_value_behaves_as_a_frozen_dataclass_does():
    use = GpuUse(1, sm_percent=40)
    assert repr(use) == "GpuUse(index=1, used_bytes=None, sm_percent=40, kind='C')"
    assert {use, GpuUse(1, None, 40), pickle.loads(pickle.dumps(use)), copy.deepcopy(use)} == {use}
    assert dataclasses.replace(use, kind="G") == GpuUse(1, None, 40, "G") != use
    assert Xid(1, 2) != Survivor(1, 2)
    assert not hasattr(use, "__dict__")
    with pytest.raises(dataclasses.FrozenInstanceError, match="index"):
        use.index = 2
    with pytest.raises(dataclasses.FrozenInstanceError, match="index"):
        del use.index
    with pytest.raises(TypeError, match=r"GpuUse.__init__\(\) missing .* 'index'"):
        GpuUse()


def test_frozen_values_do_not_share_a_default_from_a_factory():
    one, other = (Frame(0.0, Host("a"), Driver()) for _ in range(2))
    assert one.metrics == {}
    assert one.metrics is not other.metrics
