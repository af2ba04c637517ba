"""Finds the stage that holds a run back, and advises what to do about it.

Backlogs do not show the bottleneck, because the trainer admits few enough prompts to keep every backlog small. So
stages are compared by their capacity: the rate that a stage has shown while it had work.
"""

import math
import statistics
from dataclasses import dataclass

from infra.coordination.heartbeat import GENERATING, PRODUCING, SCORING, TRAINING, WorkerReport
from infra.settings.config import Config
from rewardstream.status.shortage import Shortage
from rewardstream.status.snapshot import Snapshot, Stage

_BALANCED = 0.75  # The slowest stage is no bottleneck if it has this share of the second slowest's capacity.
_MOSTLY_FULL = 0.3  # Workers that are full for this share of their busy time could use help.
_MOSTLY_SAMPLING = 0.5  # Rollouts that wait for the sampler for this share of their time would gain from more samplers.
_MOSTLY_STRAGGLERS = 0.4  # Workers that go through a step at an even pace stay below a third.
_WIDE_STALENESS = 32
_DRAIN_SECONDS = 30  # Without training, a pool should be able to work off its backlog in this time.
_WORKER_NAMES = {PRODUCING: "producer", GENERATING: "agent worker", SCORING: "reward worker", TRAINING: "trainer"}


@dataclass(frozen=True)
class Diagnosis:
    """The conclusion that `status` draws from a snapshot."""

    text: str
    """The verdict, as a sentence without its capital letter and full stop."""
    stage: str | None = None
    """The name of the stage that holds the run back, if one does."""
    pool: str | None = None
    workers: int | None = None
    """How many workers, vLLM replicas or ranks the stage should have, if more would help."""


def diagnose(snapshot: Snapshot, config: Config, shortage: Shortage | None = None) -> Diagnosis:
    if snapshot.phase == "done":
        return Diagnosis(f"the run is done, at step {snapshot.step}")
    if snapshot.phase == "stopped":
        return Diagnosis("the run is not under way")
    if shortage:  # This comes before the workers are counted, since Redis then refuses their heartbeats too.
        return Diagnosis(f"work is paused: {shortage.text}")
    stages = [stage for stage in snapshot.stages if not stage.shadow]
    if empty := [stage for stage in stages if not stage.workers]:
        stage = empty[0]
        which = f" for the pool {stage.pool!r}" if stage.title != stage.name else ""
        return _blame(stage, f"no {_WORKER_NAMES[stage.name]} is at work{which}. Start one, or wait for it to load", 1)
    if snapshot.outages:
        return Diagnosis(f"work is paused: {snapshot.outages[0]}")
    if snapshot.phase == "starting":
        return Diagnosis("the trainer is loading the model, or repeating steps from its journal")
    if snapshot.phase == "scoring":
        return _diagnose_scoring(stages)
    [trainer] = (stage.workers[0] for stage in stages if stage.name == TRAINING)
    if trainer.straggler_share >= _MOSTLY_STRAGGLERS:
        return _diagnose_stragglers(trainer, stages, config)
    working = [stage for stage in stages if stage.name != PRODUCING]
    if unmeasured := [stage for stage in working if not stage.capacity]:
        return Diagnosis(f"it is too early to tell: {unmeasured[0].title} has not finished anything yet")
    slowest, second, *_ = sorted(working, key=lambda stage: stage.capacity or 0)
    has = slowest.capacity or 0
    needs = second.capacity or 0
    if has >= _BALANCED * needs:
        both = f"{slowest.title} and {second.title}"
        return Diagnosis(f"the stages are in balance: {both} take {has:.3g} and {needs:.3g} samples a second")
    rates = f"It takes {has:.3g} samples a second, and {second.title} could take {needs:.3g}"
    advice, count = _advice(slowest, needs / has, config)
    return _blame(slowest, f"{slowest.title} is the bottleneck: {advice}. {rates}", count)


def _advice(stage: Stage, factor: float, config: Config) -> tuple[str, int | None]:
    """Return advice for making a stage `factor` times as fast, and the number of workers, if more would help.

    The number is never greater than the number that would have work at one time.
    """
    samples = config.trainer.groups_per_step * config.rollout.group_size
    admitted = samples * (config.trainer.steps_ahead + 1)
    if stage.name == TRAINING:
        ranks = stage.workers[0].ranks
        if (count := min(math.ceil(ranks * factor), samples)) > ranks:
            return f"about {count} ranks in trainer.devices would keep up", count
    elif stage.name == GENERATING and config.rollout.traits.uses_servers and _is_mostly_sampling(stage):
        count = math.ceil((len(config.rollout.urls) or config.rollout.replicas) * factor)
        return f"about {count} vLLM replicas would keep up, unless long replies set the pace", count
    elif _is_full(stage):
        most = _useful_agent_workers(stage, admitted, config) if stage.name == GENERATING else admitted
        if (count := min(math.ceil(len(stage.workers) * factor), most)) > len(stage.workers):
            return f"about {count} {_WORKER_NAMES[stage.name]}s would keep up", count
    wait = f"{stage.latency_seconds or 0:.3g} s"
    lookahead = math.ceil((config.trainer.steps_ahead + 1) * factor) - 1
    cure = _set(config, lookahead, max(config.trainer.max_staleness, lookahead))
    return f"its work takes {wait} without queueing, so more workers would not help. {cure}", None


def _useful_agent_workers(stage: Stage, admitted: int, config: Config) -> int:
    """Return the most agent workers that would speed generation up, if `admitted` rollouts may run at once."""
    if _is_mostly_sampling(stage):
        return config.trainer.groups_per_step
    limits = [agent.concurrency for agent in config.agents.values() if agent.concurrency]
    return min(math.ceil(admitted / min([config.rollout.concurrency, *limits])), admitted // config.rollout.group_size)


def _diagnose_stragglers(trainer: WorkerReport, stages: list[Stage], config: Config) -> Diagnosis:
    """Diagnose a trainer that mostly waits for a few slow samples, while the others are already scored."""
    settings = config.trainer
    lookahead, staleness = settings.steps_ahead, settings.max_staleness
    if settings.takes_prompts_in_order:
        cure = _set(config, max(2, lookahead), max(_WIDE_STALENESS, 2 * staleness))
    elif 2 * trainer.overdue_share >= trainer.straggler_share:
        cure = _set(config, lookahead, 2 * staleness)
    else:  # Slow groups have taken up the whole lookahead.
        cure = _set(config, 2 * lookahead + 1, max(staleness, 4 * lookahead + 2))
    slow = max((stage for stage in stages if stage.name in (GENERATING, SCORING)), key=lambda s: s.oldest_seconds or 0)
    oldest = f" The oldest has been {slow.title} for {slow.oldest_seconds:.0f} s." if slow.oldest_seconds else ""
    share = f"{trainer.straggler_share:.0%} of its time"
    return Diagnosis(f"the trainer waits for stragglers for {share}, so more workers would not help.{oldest} {cure}")


def _set(config: Config, lookahead: int, max_staleness: int) -> str:
    """Return the advice to resume with these settings, which colocate mode would ignore."""
    if config.mode.colocate:
        return "Give the roles devices of their own"
    return f"Resume with trainer.lookahead={lookahead} trainer.max_staleness={max_staleness}"


def _diagnose_scoring(stages: list[Stage]) -> Diagnosis:
    """Diagnose reward workers that serve clients, with no trainer.

    Clients limit the samples that they have in flight, so their real demand is unknown. A pool whose workers are always
    full is taken to be behind that demand.
    """
    for stage in (stage for stage in stages if stage.backlog):
        if not stage.capacity:
            return Diagnosis(f"it is too early to tell: {stage.title} has not finished anything yet")
        seconds = stage.backlog / stage.capacity
        if _is_full(stage) and (seconds > _DRAIN_SECONDS or stage.rate >= _BALANCED * stage.capacity):
            count = math.ceil(len(stage.workers) * max(2, seconds / _DRAIN_SECONDS))
            advice = f"its workers are full, and its backlog takes {seconds:.0f} s. Try about {count} reward workers"
            return _blame(stage, f"{stage.title} is the bottleneck: {advice}", count)
    return Diagnosis("scoring keeps up")


def _is_full(stage: Stage) -> bool:
    return statistics.mean(worker.full_share for worker in stage.workers if worker.capacity) >= _MOSTLY_FULL


def _is_mostly_sampling(stage: Stage) -> bool:
    shares = [worker.sampling_share for worker in stage.workers if worker.sampling_share is not None]
    return statistics.mean(shares or [1.0]) >= _MOSTLY_SAMPLING


def _blame(stage: Stage, text: str, workers: int | None) -> Diagnosis:
    return Diagnosis(text, stage.name, stage.pool or None, workers)
