import numpy as np
import pytest

from reward_workers.results import Result, from_return


@pytest.mark.parametrize("returned", [1, True, 1.0, np.float32(1), np.bool_(True), {"score": 1}])
def test_any_kind_of_number_is_one(returned):
    assert from_return(returned) == Result(1.0)


@pytest.mark.parametrize("returned", [float("nan"), float("inf"), "1.0", [1.0], {"reward": 1}, {"score": "1"}])
def test_anything_else_is_a_failure(returned):
    result = from_return(returned)
    assert result.value is None
    assert result.error.startswith("returned")


def test_metrics_become_plain_json():
    metrics = from_return({"score": 0, "pred": "7", "v": np.arange(2), "gap": float("nan"), 3: {"k": (1,)}}).metrics
    assert metrics == {"pred": "7", "v": [0, 1], "gap": None, "3": {"k": [1]}}
