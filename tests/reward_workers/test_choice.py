"""A client's choice of rewards, in an entry and in a pool's worker."""

import pytest

from infra.messages.codec import BadEntry, decode, encode
from infra.messages.sample import Sample
from infra.messages.types import SampleMeta, Trajectory
from reward_workers.choice import RewardChoice
from rewardstream.configs import config_of


def meta(*chosen):
    return SampleMeta(id="a.0", kind="client", chosen=chosen)


def test_only_an_entry_with_a_choice_has_the_version_that_released_workers_refuse():
    plain, choosing = (Trajectory(meta=each, sample=Sample()) for each in (meta(), meta("a b", 'é,"')))
    assert (encode(plain)[b"v"], b"chosen" in encode(plain), encode(choosing)[b"v"]) == (b"1", False, b"2")
    assert decode(Trajectory, encode(choosing)) == choosing


@pytest.mark.parametrize("damaged", [b"math", b'"math"', b"[1]", b"[" * 10_000], ids=lambda value: value[:8].decode())
def test_a_choice_that_cannot_be_read_is_never_taken_for_all_rewards(damaged):
    with pytest.raises(BadEntry, match="chosen"):
        decode(Trajectory, encode(Trajectory(meta=meta("a"), sample=Sample())) | {b"chosen": damaged})


@pytest.mark.parametrize("chosen", [(), ("a",), ("b", "a"), ("c",), ("a", "c"), ("a", "unknown"), ("trial",)])
def test_each_score_says_how_many_pools_answer(chosen):
    pools = {"a": "default", "b": "default", "c": "other", "trial": "trial"}
    rewards = {name: {"use": "exact", "pool": pool} for name, pool in pools.items()}
    config = config_of({"rewards": rewards, "scoring": {"pools": {"trial": {"shadow": True}}}})
    choices = [RewardChoice(config, pool) for pool in config.pools]
    answering = [choice for choice in choices if choice.owes_score(meta(*chosen))]
    assert {choice.pool_count(meta(*chosen)) for choice in answering} == {len(answering)}
