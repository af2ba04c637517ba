"""Reads the state of a run's stages from Redis, without changing anything."""

import statistics
from dataclasses import dataclass, field

from infra.coordination.heartbeat import GENERATING, PRODUCING, SCORING, TRAINING, WorkerReport, live_workers
from infra.coordination.progress import latest_progress
from infra.settings.config import Config
from infra.streams.broker import Broker, as_dict
from infra.streams.keys import AGENTS, TRAINER, pool_group


@dataclass(kw_only=True)
class Stage:
    """The state of one stage of the pipeline: producing, generating, one pool's scoring, or training."""

    name: str
    pool: str = ""
    shadow: bool = False
    backlog: int = 0
    """The entries that wait or are being worked on. They are prompts for generating, and otherwise samples."""
    oldest_seconds: float | None = None
    rate: float = 0.0
    capacity: float | None = None
    """The samples a second that the stage would finish if it always had work."""
    latency_seconds: float | None = None
    failed: int = 0
    workers: list[WorkerReport] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    """The workers whose rewards differ from those of the pool's most recently started worker."""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.pool})" if self.pool not in ("", "default") else self.name


@dataclass(kw_only=True)
class Snapshot:
    """The state of a whole run at one moment."""

    run: str
    step: int | None = None
    steps: int | None = None
    phase: str = "unknown"
    """`starting`, `train`, `eval` or `done`; `scoring` where nothing is trained; `stopped` if there is no Redis."""
    stages: list[Stage] = field(default_factory=list)
    dead: int = 0
    outages: list[str] = field(default_factory=list)


async def take_snapshot(config: Config, broker: Broker) -> Snapshot:
    keys = broker.keys
    trainer = config.settings.trainer
    now = await broker.now()
    workers = await live_workers(broker)
    progress = await latest_progress(broker)
    fingerprints = as_dict(await broker.call("HGETALL", keys.fingerprints))
    # An entry on a stage's first stream counts once. A pool has a second stream, on which an entry is a whole group.
    entry_sizes = (1, config.rollout.group_size if trainer else 1)

    async def stage(name: str, groups: list[tuple[str, str]], pool: str = "", shadow: bool = False) -> Stage:
        """Describe one stage. `groups` are the consumer groups that it reads, as (stream, group)."""
        own = [worker for worker in workers if (worker.stage, worker.pool) == (name, pool)]
        backlogs = [await _backlog_of(broker, *group) for group in groups]
        measured = [worker.capacity for worker in own if worker.capacity]
        latencies = [worker.latency for worker in own if worker.latency is not None]
        current = fingerprints.get(pool.encode(), b"").decode()
        return Stage(
            name=name,
            pool=pool,
            shadow=shadow,
            backlog=sum(count * size for (count, _), size in zip(backlogs, entry_sizes, strict=False)),
            oldest_seconds=max((max(0, now - since) / 1000 for _, since in backlogs if since), default=None),
            rate=sum(worker.rate for worker in own),
            capacity=statistics.mean(measured) * len(own) if measured else None,
            latency_seconds=statistics.mean(latencies) if latencies else None,
            failed=sum(worker.failed for worker in own),
            workers=own,
            outdated=[worker.name for worker in own if current and worker.fingerprint != current],
        )

    stages = [
        await stage(
            SCORING,
            [(s, pool_group(pool)) for s in (keys.trajectories, keys.groups(pool.name))],
            pool.name,
            pool.shadow,
        )
        for pool in config.pools
    ]
    if trainer:
        first = [await stage(PRODUCING, []), await stage(GENERATING, [(keys.prompts, AGENTS)])]
        last = await stage(TRAINING, [(keys.scores, TRAINER)])
        last.backlog //= max(1, sum(not pool.shadow for pool in config.pools))  # Each pool sends a score per sample.
        stages = [*first, *stages, last]
    if not trainer:
        phase = "scoring"
    elif not progress or (not progress.weights and progress.phase != "done"):
        phase = "starting"
    else:
        phase = progress.phase
    notices = await broker.call("MGET", keys.waiting, keys.agents_waiting, keys.trainer_waiting)
    return Snapshot(
        run=config.run,
        step=progress.policy_version if progress else None,
        steps=trainer.steps if trainer else None,
        phase=phase,
        stages=stages,
        dead=await broker.call("XLEN", keys.dead),
        outages=[notice.decode(errors="replace") for notice in notices if notice],
    )


async def _backlog_of(broker: Broker, stream: str, group: str) -> tuple[int, int | None]:
    """Return a consumer group's backlog, and the Unix time in ms at which its oldest entry was added."""
    infos = [info for info in await broker.groups_of(stream) if info[b"name"] == group.encode()]
    if not infos:
        return 0, None
    [info] = infos
    first = await broker.call("XPENDING", stream, group, "-", "+", 1)
    if not first:
        first = await broker.call("XRANGE", stream, b"(" + info[b"last-delivered-id"], "+", "COUNT", 1)
    if not first:
        return 0, None
    return await broker.backlog(stream, group), int(first[0][0].partition(b"-")[0])
