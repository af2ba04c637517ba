import numpy as np
import pytest

from infra.messages.types import Ticket
from reward_workers.managers import combine
from reward_workers.results import Result, from_return


def score(**results):
    weights = {name: {"a": 1.0, "b": 0.5}[name] for name in results}
    return combine(Ticket(id="x", kind="client"), results, weights, "default", "").report()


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


def test_rewards_add_up_by_weight_and_keep_every_metric():
    assert score(a=Result(1.0, {"k": 1, "own": 2}), b=Result(3.0, {"k": 4})) == {
        "status": "scored",
        "reward": 2.5,
        "rewards": {"a": 1.0, "b": 3.0},
        "metrics": {"a/k": 1, "own": 2, "b/k": 4},
        "error": None,
    }


def test_none_does_not_apply_and_a_failure_is_never_a_number():
    outcomes = [score(a=Result(), b=Result(0.0)), score(a=Result()), score(a=Result(1.0), b=Result(error="boom"))]
    outcomes.append(score(a=Result(1.7e308), b=Result(1.7e308)))
    assert [(outcome["status"], outcome["reward"], outcome["error"]) for outcome in outcomes] == [
        ("scored", 0.0, None),
        ("skipped", None, None),
        ("failed", None, "b: boom"),
        ("failed", None, "the rewards add up to inf"),
    ]
