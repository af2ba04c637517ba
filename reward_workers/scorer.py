"""Scoring trajectories with the rewards of a pool, and then with the pool's manager."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from infra.errors import InputError
from infra.messages.large_values import LargeValues
from infra.messages.sample import Sample, sample_kwargs
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from infra.messages.values import pack
from infra.settings.config import Config
from infra.settings.pools import Pool
from infra.streams.broker import Broker
from infra.streams.large_store import GONE, LargeValueReader
from infra.streams.shares import EntryWork
from reward_workers.cache import ResultCache, cache_key
from reward_workers.choice import RewardChoice
from reward_workers.combining import ScoreCombiner, values_for_manager
from reward_workers.fingerprints import pool_fingerprint, reward_fingerprint
from reward_workers.hosting.pool_runners import PoolRunners
from reward_workers.hosting.process import RewardRequest
from reward_workers.hosting.runner import RewardRunner
from reward_workers.results import RewardResult

log = logging.getLogger(__name__)

_NOT_APPLICABLE = RewardResult()
_WITHOUT_GROUPS = {
    "group": "scores groups, so it is left out of evaluations, which have one sample for each prompt. "
    "Raise trainer.eval_samples to give it groups, or set `scope: sample` if it needs none",
    "group if any": "gets no groups in evaluations, which have one sample for each prompt. If it compares a "
    "group's samples, raise trainer.eval_samples, or set `scope: group` to leave it out. If not, set `scope: sample`",
}


@dataclass(slots=True)
class PendingSample:
    """A trajectory that is waiting for its score."""

    trajectory: Trajectory
    on_score: Callable[[ScoreMessage], None]
    large_values: LargeValues | None = field(default=None, init=False)
    """What the placeholders in the sample stand for. Only the rewards' processes put the values back."""
    work: EntryWork = field(default_factory=EntryWork)
    """The work on the entry that the sample is from. If it is withdrawn, `on_score` is not called."""
    results: dict[str, RewardResult] = field(default_factory=dict)
    """The results that have come so far, by the reward's name."""
    has_left_out: bool = False
    """Whether a reward for groups has been left out, because the sample is evaluated alone."""
    _packed: bytes = b""

    def packed_input(self, *, with_tokens: bool) -> bytes:
        """Return the sample as a packed `RewardInput`. Rewards that need no tokens share one copy."""
        if with_tokens:
            return self.packed_with({"tokens": self.trajectory.tokens})
        self._packed = self._packed or self.packed_with({})
        return self._packed

    def packed_with(self, context: dict[str, Any]) -> bytes:
        """Return the sample as a packed `RewardInput` with this context."""
        if self.large_values:
            context = context | {"large": self.large_values.digest}
        return pack([sample_kwargs(self.trajectory.sample), context])


@dataclass(slots=True)
class _ScoringProgress:
    """The state of one call of `PoolScorer.score`."""

    unscored: int
    all_scored: asyncio.Event = field(default_factory=asyncio.Event)
    to_cache: dict[bytes, RewardResult] = field(default_factory=dict)


class PoolScorer:
    """The rewards and the manager of one pool, which together turn trajectories into scores.

    The scorer decides which reward is asked about which samples. Its `runners` make the calls, and its `combiner` turns
    the results into scores.
    """

    fingerprint: str
    """The pool's fingerprint. Available after `start`."""

    def __init__(
        self,
        config: Config,
        pool: Pool,
        broker: Broker,
        search: Sequence[str],
        report_outage: Callable[[str], None],
        inline: bool,
    ) -> None:
        self._pool = pool
        self._large_values = LargeValueReader(broker)
        self._cache = ResultCache(broker, config.scoring.cache_size)
        self.choice = RewardChoice(config, pool)
        self.combiner = ScoreCombiner(config, pool, self.choice)
        self.runners = PoolRunners(config, pool, broker.url, search, report_outage, inline)
        self._rewards = self.runners.rewards
        self._warned_of_evaluation: set[str] = set()

    async def start(self) -> None:
        """Load the rewards and the manager. Raises InputError for the first of them that cannot be used."""
        await self.runners.start()
        self._check_settings()
        self._reward_fingerprints = {name: reward_fingerprint(r.settings, r.info) for name, r in self._rewards.items()}
        manager = self._pool.settings.manager
        if user_manager := self.runners.user_manager:
            manager = reward_fingerprint(user_manager.settings, user_manager.info)
        self.fingerprint = pool_fingerprint(
            self._pool.rewards, self._reward_fingerprints, manager, self.combiner.manager_kwargs
        )

    def needs_group(self, meta: SampleMeta) -> bool:
        """Return whether any reward must see this sample together with the rest of its group."""
        return meta.size > 1 and any(runner.info.scope != "sample" for runner in self._rewards.values())

    @property
    def has_only_optional_groups(self) -> bool:
        """Whether every reward can also score a part of a group, as a TRL function can."""
        return all(runner.info.scope != "group" for runner in self._rewards.values())

    async def score(self, groups: Sequence[Sequence[PendingSample]]) -> None:
        """Score the samples, and call each sample's `on_score` as soon as its score is known.

        There must be at least one sample, and each must want one of the pool's rewards. Pass a sample that no reward
        needs in its group as a group of one. `runners.serve` must be running.
        """
        if not (groups := await self._with_large_values(groups)):
            return
        progress = _ScoringProgress(unscored=sum(map(len, groups)))
        for name, runner in self._rewards.items():
            await self._request_results(progress, name, runner, groups)
        await progress.all_scored.wait()
        await self._cache.put(progress.to_cache)

    async def _with_large_values(self, groups: Sequence[Sequence[PendingSample]]) -> Sequence[Sequence[PendingSample]]:
        """Give the samples their rows' large values. Return the groups without the samples whose values are gone.

        The trainer deletes a group's values when it is done with the group. So such a sample is a duplicate, or this
        is a shadow pool that has fallen behind, and nobody uses the sample's score.
        """
        if not (referring := [pending for group in groups for pending in group if pending.trajectory.meta.large]):
            return groups
        found = await self._large_values.read(pending.trajectory.meta for pending in referring)
        for pending in referring:
            pending.large_values = found.get(pending.trajectory.meta.large)
            if not pending.large_values:
                failure = self.combiner.failed_score(pending.trajectory.meta, GONE)
                pending.on_score(replace(failure, status="skipped") if self._pool.shadow else failure)
        whole = ([each for each in group if each.large_values or not each.trajectory.meta.large] for group in groups)
        return [group for group in whole if group]

    async def _request_results(
        self, progress: _ScoringProgress, name: str, runner: RewardRunner, groups: Sequence[Sequence[PendingSample]]
    ) -> None:
        """Ask one reward for its results. Cached samples, and those to which it does not apply, need no call."""
        request_samples: list[list[PendingSample]] = []
        for group in groups:
            applicable = []
            for pending in group:
                if name not in self.choice.rewards(pending.trajectory.meta):
                    continue
                if result := self._result_without_a_call(name, runner, pending):
                    self._add_results(progress, name, [pending], None, [result])
                else:
                    applicable.append(pending)
            if applicable and _scores_groups(runner, applicable[0].trajectory):
                request_samples.append(applicable)
            else:
                request_samples += [[pending] for pending in applicable]

        keys: Sequence[bytes | None] = [None] * len(request_samples)
        cached: list[RewardResult | None] = [None] * len(request_samples)
        if runner.settings.cache and not runner.info.wants_tokens:  # The cache's key does not cover the tokens.
            keys = [cache_key(self._reward_fingerprints[name], only.trajectory.sample) for [only] in request_samples]
            cached = await self._cache.get(keys)

        requests = []
        with_tokens = runner.info.wants_tokens
        for samples, key, result in zip(request_samples, keys, cached, strict=True):
            if result:
                self._add_results(progress, name, samples, None, [result])
                continue
            inputs = [pending.packed_input(with_tokens=with_tokens) for pending in samples]
            on_results = partial(self._add_results, progress, name, samples, key)
            may_share_call = not _scores_groups(runner, samples[0].trajectory)
            large, work = _large_values_of(samples), samples[0].work
            requests.append(RewardRequest(inputs, on_results, may_share_call, large_values=large, work=work))
        runner.submit(requests)

    def _result_without_a_call(self, name: str, runner: RewardRunner, pending: PendingSample) -> RewardResult | None:
        """Return the result for a sample to which the reward does not apply, or None if the reward must be asked."""
        if not runner.settings.applies_to(pending.trajectory.sample.data_source):
            return _NOT_APPLICABLE
        meta, scope = pending.trajectory.meta, runner.info.scope
        if meta.kind != "eval" or meta.size > 1 or scope == "sample":
            return None
        if name not in self._warned_of_evaluation:
            self._warned_of_evaluation.add(name)
            log.warning("%s %s", runner.title, _WITHOUT_GROUPS[scope])
        if scope != "group":
            return None
        pending.has_left_out = True
        return RewardResult(metrics={f"{name}/left_out": 1})

    def _add_results(
        self,
        progress: _ScoringProgress,
        name: str,
        samples: Sequence[PendingSample],
        key: bytes | None,
        results: Sequence[RewardResult],
    ) -> None:
        """Record one reward's results, to be cached under `key`. A sample with all its results goes to the manager."""
        for pending, result in zip(samples, results, strict=True):
            pending.results[name] = result
            if key:
                progress.to_cache[key] = result
            if len(pending.results) == len(self.choice.rewards(pending.trajectory.meta)):
                self._ask_manager(progress, pending)

    def _ask_manager(self, progress: _ScoringProgress, pending: PendingSample) -> None:
        """Have the manager combine a sample's results. It is not asked if a reward has failed, or if none applies."""
        # The results have come in any order, and a score lists them in the config's.
        results = {name: pending.results[name] for name in self.choice.rewards(pending.trajectory.meta)}
        pending.results = results
        if not (values := values_for_manager(results)):
            self._finish(progress, pending, [_NOT_APPLICABLE])
        elif user_manager := self.runners.user_manager:
            metrics = {name: result.metrics for name, result in results.items()}
            packed = pending.packed_with({"rewards": values, "weights": self.combiner.weights, "metrics": metrics})
            on_results = partial(self._finish, progress, pending)
            request = RewardRequest([packed], on_results, large_values=_large_values_of([pending]), work=pending.work)
            user_manager.submit([request])
        else:
            self._finish(progress, pending, [self.combiner.call_builtin_manager(pending.trajectory.sample, values)])

    def _finish(self, progress: _ScoringProgress, pending: PendingSample, totals: Sequence[RewardResult]) -> None:
        """Deliver a sample's score. `totals` holds the manager's one result."""
        # A user's manager may rely on the reward that was left out. That must not stop the run as a failure would.
        total = _NOT_APPLICABLE if pending.has_left_out and totals[0].error else totals[0]
        if not pending.work.is_withdrawn:
            pending.on_score(self.combiner.score(pending.trajectory.meta, pending.results, total, self.fingerprint))
        progress.unscored -= 1
        if not progress.unscored:
            progress.all_scored.set()

    def _check_settings(self) -> None:
        """Raise InputError for settings that cannot work with the loaded rewards or the built-in manager."""
        is_builtin = self.runners.user_manager is None
        if is_builtin and (error := self.combiner.call_builtin_manager(Sample(token_count=1), {}).error):
            raise InputError(f"manager {self._pool.settings.manager!r} cannot take its manager_kwargs: {error}")
        for runner in self._rewards.values():
            if runner.settings.cache and runner.info.scope != "sample":
                raise InputError(
                    f"{runner.title}: a score that depends on its group cannot be cached. Set `scope: sample`"
                )
            if self._pool.shadow and runner.info.scope != "sample":
                raise InputError(f"{runner.title}: a shadow pool may miss part of a group. Set `scope: sample`")


def _large_values_of(samples: Sequence[PendingSample]) -> list[LargeValues]:
    return [pending.large_values for pending in samples if pending.large_values]


def _scores_groups(runner: RewardRunner, trajectory: Trajectory) -> bool:
    """Return whether the reward takes this sample's group in a call of its own.

    A client's sample without a prompt belongs to no group, and neither does an evaluation's only sample of a prompt.
    """
    if runner.info.scope != "group if any":
        return runner.info.scope == "group"
    meta = trajectory.meta
    return meta.size > 1 or meta.kind == "train" or (meta.kind == "client" and bool(trajectory.sample.prompt))
