"""One reward's queue: which calls go to which host, and what becomes of them after a fault."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import psutil

from infra.settings.schema import RewardSettings
from infra.tasks import all_of, race
from reward_workers.hosting.channels import Channel, ChildChannel, InlineChannel
from reward_workers.hosting.lane import Call, Facts, Job, Lane
from reward_workers.hosting.loading import Spec
from reward_workers.results import Result

WORK_AHEAD_SECONDS = 0.1  # enough to hide round trips, too little to keep work from other workers
_FIRST_BATCH = 16


class Runner:
    def __init__(
        self,
        title: str,
        spec: Spec,
        settings: RewardSettings,
        on_outage: Callable[[str], None],
        *,
        inline: bool = False,
    ) -> None:
        self.title, self.spec, self.settings, self._on_outage = title, spec, settings, on_outage
        self.seconds = 2 * WORK_AHEAD_SECONDS
        """How long a call of the function has taken lately."""
        self._cpu_seconds = 0.0
        self._batch = min(_FIRST_BATCH, settings.batch_size)
        self._queue: deque[Call] = deque()
        memory_mb = settings.memory_mb or (None if settings.runs_a_model else psutil.virtual_memory().total // 2**22)

        async def connect() -> Channel:
            return InlineChannel() if inline else await ChildChannel.start(memory_mb)

        self._lanes = [Lane(self, spec, connect, not inline) for _ in range(1 if inline else settings.processes)]

    @property
    def facts(self) -> Facts:
        return self._lanes[0].facts

    @property
    def width(self) -> int:
        """How many samples it can work on at once."""
        per_call = self._batch if self.facts.takes_many else 1
        return len(self._lanes) * (max(per_call, self.settings.concurrency) if self.facts.is_async else per_call)

    @property
    def busy_seconds(self) -> float:
        """For how long one call keeps its process from the others."""
        return self._cpu_seconds if self.facts.is_async else self.seconds

    @property
    def rate(self) -> float:
        """Samples a second. An async function that computes has only one core in each process."""
        return min(self.width / max(self.seconds, 1e-6), len(self._lanes) / max(self._cpu_seconds, 1e-6))

    async def start(self) -> None:
        """Raises InputError if the reward cannot be loaded."""
        await all_of(lane.start() for lane in self._lanes)

    async def move(self, on_device: bool) -> None:
        await all_of(lane.move(on_device) for lane in self._lanes)

    async def serve(self) -> None:
        await race(*(lane.serve() for lane in self._lanes))

    async def close(self) -> None:
        await all_of(lane.close() for lane in self._lanes)

    def submit(self, calls: Sequence[Call]) -> None:
        self._queue.extend(calls)
        self.feed()

    def feed(self) -> None:
        """Give each job to the host that has the fewest."""
        if self.facts.is_async:
            depth = self.settings.concurrency
        else:
            depth = 1 if self.facts.takes_many else 1 + int(WORK_AHEAD_SECONDS / max(self.seconds, 1e-4))
        new: dict[Lane, list[Job]] = {lane: [] for lane in self._lanes if lane.is_open}
        free = list(new)
        while self._queue and free:
            lane = free[0] if len(free) == 1 else min(free, key=lambda lane: len(lane.sent) + len(new[lane]))
            cohort = self._queue[0].cohort
            if len(lane.sent) + len(new[lane]) >= (depth if cohort is None else 1):
                break
            new[lane].append(self._next_job())
            if cohort is not None:
                while self._queue and self._queue[0].cohort is cohort:
                    new[lane].append(self._next_job())
                free.remove(lane)
        for lane, jobs in new.items():
            if jobs:
                lane.send(jobs)

    def answered(self, job: Job, seconds: float, cpu_seconds: float, results: list[Result]) -> None:
        self.seconds += (seconds - self.seconds) / 4
        self._cpu_seconds += (cpu_seconds / len(results) - self._cpu_seconds) / 16
        if (delay := results[0].retry_after) is not None:
            self.waiting(results[0].error or "")
            asyncio.get_running_loop().call_later(delay, partial(self._put_first, job))
            return
        if self.facts.takes_many:
            self._resize(len(job), seconds)
        if len(results) == sum(len(call.items) for call in job):
            for place, call in enumerate(job):
                call.done(results if len(job) == 1 else results[place : place + 1])
        else:
            self._failed(job, results[0])

    def lost(self, running: list[Job], queued: list[Job], failure: Result, certain: bool) -> None:
        """Fail the call that is surely at fault, if there is one. Else run each half of the suspects by itself."""
        calls = [call for job in running for call in job]
        self._put_first([call for job in queued for call in job])
        if certain and running:
            self._resize(len(running[0]), self.spec.timeout)
        if len(calls) == 1 and (certain or calls[0].cohort is not None):
            self._failed(calls, failure)
        else:
            halves = object(), object()
            for place, call in enumerate(calls):
                call.cohort, call.may_share = halves[2 * place // len(calls)], False
            self._put_first(calls)

    def waiting(self, outage: str) -> None:
        self._on_outage(f"{self.title} waits: {outage}")

    def _failed(self, job: Job, failure: Result) -> None:
        if len(job) == 1:
            job[0].done([failure] * len(job[0].items))
            return
        for call in job:
            call.may_share = False
        self._put_first(job)

    def _put_first(self, calls: Sequence[Call]) -> None:
        self._queue.extendleft(reversed(calls))
        self.feed()

    def _next_job(self) -> Job:
        job = [self._queue.popleft()]
        if self.facts.takes_many and job[0].may_share:
            while self._queue and self._queue[0].may_share and len(job) < self._batch:
                job.append(self._queue.popleft())
        return job

    def _resize(self, size: int, seconds: float) -> None:
        """Keep a batch well within the time-out, which is for the whole call."""
        if size > 1 and seconds > self.spec.timeout / 3:
            self._batch = size // 2
        elif size == self._batch and seconds < self.spec.timeout / 8:
            self._batch = min(2 * size, self.settings.batch_size)
