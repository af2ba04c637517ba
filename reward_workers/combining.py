"""Combines the results of a pool's rewards on one sample into the pool's score."""

from collections.abc import Mapping
from typing import Any

from infra.messages.parts import RewardParts, add_parts, as_floats
from infra.messages.sample import Sample
from infra.messages.totals import merge_metrics
from infra.messages.types import SampleMeta, ScoreMessage
from infra.settings.config import Config
from infra.settings.pools import Pool
from reward_workers.choice import RewardChoice
from reward_workers.managers import BUILTIN_MANAGERS, run_defaults
from reward_workers.results import RewardResult, from_exception, from_return


class ScoreCombiner:
    """The rules by which one pool makes a score: its weights, its built-in manager, and what counts as a failure."""

    def __init__(self, config: Config, pool: Pool, choice: RewardChoice) -> None:
        self.weights = {name: reward.weight for name, reward in pool.rewards.items()}
        self.manager_kwargs: dict[str, Any] = dict(pool.settings.manager_kwargs)
        if builtin := BUILTIN_MANAGERS.get(pool.settings.manager):
            defaults = run_defaults(builtin, self.manager_kwargs, config.rollout.max_new_tokens)
            self.manager_kwargs = defaults | self.manager_kwargs
        self._pool, self._choice = pool, choice

    def call_builtin_manager(self, sample: Sample, values: Mapping[str, float]) -> RewardResult:
        manager = BUILTIN_MANAGERS[self._pool.settings.manager]
        try:
            return from_return(manager(sample, values, self.weights, **self.manager_kwargs))
        except (TypeError, ValueError) as error:
            return from_exception(error)

    def failed_score(self, meta: SampleMeta, error: str) -> ScoreMessage:
        """Return the score of a sample that cannot be given to the rewards at all."""
        pools = self._choice.pool_count(meta)
        return ScoreMessage(meta=meta, pool=self._pool.name, pools=pools, status="failed", error=error)

    def score(
        self, meta: SampleMeta, results: Mapping[str, RewardResult], total: RewardResult, fingerprint: str
    ) -> ScoreMessage:
        """Return a sample's score, given each reward's result and the manager's `total`."""
        named = [*results.items(), ("manager", total)]
        errors = [f"{name}: {result.error}" for name, result in named if result.error]
        reward, parts = total.value, None
        if not errors and any(result.spread for result in results.values()):
            reward, parts = _reward_and_parts(total.value, results, self.weights)
        return ScoreMessage(
            meta=meta,
            pool=self._pool.name,
            pools=self._choice.pool_count(meta),
            fingerprint=fingerprint,
            status="failed" if errors else "skipped" if reward is None else "scored",
            reward=reward,
            parts=None if meta.kind == "client" else parts,
            rewards={name: result.value for name, result in results.items()},
            metrics=merge_metrics({name: result.metrics for name, result in named if result.metrics}),
            failed=[name for name, result in named if result.error],
            error="; ".join(errors) or None,
            traceback=next((result.traceback for _, result in named if result.traceback), None),
        )


def values_for_manager(results: Mapping[str, RewardResult]) -> dict[str, float]:
    """Return the values that the manager is to combine. There are none if a reward has failed, or if none applies."""
    if any(result.error for result in results.values()):
        return {}
    return {name: each.value for name, each in results.items() if each.value is not None and not each.is_per_token}


def _reward_and_parts(
    total: float | None, results: Mapping[str, RewardResult], weights: Mapping[str, float]
) -> tuple[float | None, RewardParts | None]:
    """Return a sample's reward and its parts, given the manager's `total`. Token values alone give a reward of 0."""
    parts = []
    for name, result in results.items():
        kind, values = result.spread or (None, [])
        weighted = [weights[name] * value for value in values]
        if result.is_per_token:
            teachers = [as_floats(values)] if kind == "teacher" else []
            parts.append(RewardParts(per_token=as_floats(weighted), token_rewards=[name], teachers=teachers))
        elif kind and total is not None:
            parts.append(RewardParts(per_turn=weighted))
    if not parts:
        return total, None
    return total or 0.0, add_parts(parts, is_alone=total is None)
