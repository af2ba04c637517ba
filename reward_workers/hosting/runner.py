"""One reward's queue: which requests go to which process, and how they are retried after a fault."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import psutil

from infra.settings.schema import RewardSettings
from infra.streams.shares import EntryWork
from infra.tasks import gather_all, race
from reward_workers.functions.spec import RewardInfo, RewardSpec
from reward_workers.hosting.connections import ChildConnection, ExecutorConnection, InlineConnection
from reward_workers.hosting.process import RewardCall, RewardProcess, RewardRequest
from reward_workers.results import RewardResult

WORK_AHEAD_SECONDS = 0.1
"""The seconds of work to queue ahead: enough to hide round trips, but not so much that other workers go idle."""
_FIRST_CALL_SIZE = 16
_WITHDRAWN = RewardResult(error="the sample was withdrawn")


class RewardRunner:
    """The queue of requests for one reward, and the processes that answer them.

    A fault fails only the request that caused it. If a call with several requests fails, each request is retried alone.
    If a process is lost, the requests that it was running are split in half and retried until the bad one is found.
    """

    def __init__(
        self,
        title: str,
        spec: RewardSpec,
        settings: RewardSettings,
        report_outage: Callable[[str], None],
        *,
        inline: bool = False,
    ) -> None:
        """`title` names the reward in messages. `inline` runs the reward in the worker's own process."""
        self.title = title
        self.spec = spec
        self.settings = settings
        self.call_seconds = 2 * WORK_AHEAD_SECONDS
        """A moving average of the time that one call takes."""
        self._cpu_seconds = 0.0
        """For an async reward, a moving average of the CPU time that one sample takes."""
        self._call_size = min(_FIRST_CALL_SIZE, settings.batch_size)
        """The most requests that a function that takes many samples gets in one call."""
        self._queue: deque[RewardRequest] = deque()
        self._report_outage = report_outage

        async def connect() -> ExecutorConnection:
            return InlineConnection() if inline else await ChildConnection.start(_memory_limit_mb(settings))

        count = 1 if inline else settings.processes
        self._processes = [RewardProcess(self, spec, connect, has_time_limit=not inline) for _ in range(count)]

    @property
    def info(self) -> RewardInfo:
        return self._processes[0].info

    @property
    def concurrent_samples(self) -> int:
        """How many samples the reward can work on at once, in all its processes."""
        per_call = self._call_size if self.info.takes_many else 1
        return len(self._processes) * (max(per_call, self.settings.concurrency) if self.info.is_async else per_call)

    @property
    def busy_seconds(self) -> float:
        """For how long one call keeps its process from running other calls."""
        return self._cpu_seconds if self.info.is_async else self.call_seconds

    @property
    def samples_per_second(self) -> float:
        """The reward's estimated throughput. Even an async reward is limited to one core for each process."""
        limit_by_concurrency = self.concurrent_samples / max(self.call_seconds, 1e-6)
        limit_by_cpu = len(self._processes) / max(self._cpu_seconds, 1e-6)
        return min(limit_by_concurrency, limit_by_cpu)

    async def start(self) -> None:
        """Start the processes. Raises InputError if the reward cannot be loaded."""
        await gather_all(process.start() for process in self._processes)

    async def move(self, on_device: bool) -> None:
        await gather_all(process.move(on_device) for process in self._processes)

    async def serve(self) -> None:
        await race(*(process.serve() for process in self._processes))

    async def close(self) -> None:
        await gather_all(process.close() for process in self._processes)

    def submit(self, requests: Sequence[RewardRequest]) -> None:
        """Queue the requests. While `serve` runs, each request's `on_results` is called exactly once."""
        self._queue.extend(self._without_withdrawn(requests))
        self.dispatch()

    def requeue(self, requests: Sequence[RewardRequest]) -> None:
        """Put the requests back at the front of the queue, and dispatch."""
        self._queue.extendleft(reversed(self._without_withdrawn(requests)))
        self.dispatch()

    def drop_withdrawn(self) -> None:
        """Give up the requests whose work has been withdrawn. Each is answered with a failure that nobody publishes."""
        self._queue = deque(self._without_withdrawn(self._queue))
        for process in self._processes:
            process.cancel_withdrawn()

    def queued_work(self) -> Iterator[EntryWork]:
        """Yield the work of the requests that wait for their first attempt."""
        return (request.work for request in self._queue if request.retry_set is None)

    def running_work(self) -> Iterator[EntryWork]:
        """Yield the work of the requests that the processes have."""
        calls = (call for process in self._processes for call in process.unanswered.values())
        return (request.work for call in calls for request in call)

    def dispatch(self) -> None:
        """Send queued requests to the processes that have room, the least busy process first."""
        max_calls = self._max_calls_per_process()
        new_calls: dict[RewardProcess, list[RewardCall]] = {p: [] for p in self._processes if p.accepts_calls}
        available = list(new_calls)

        def load(process: RewardProcess) -> int:
            return len(process.unanswered) + len(new_calls[process])

        while self._queue and available:
            process = available[0] if len(available) == 1 else min(available, key=load)
            retry_set = self._queue[0].retry_set
            if load(process) >= (max_calls if retry_set is None else 1):  # A retry set needs an idle process.
                break
            new_calls[process].append(self._take_call())
            if retry_set is not None:
                while self._queue and self._queue[0].retry_set is retry_set:
                    new_calls[process].append(self._take_call())
                available.remove(process)
        for process, calls in new_calls.items():
            if calls:
                process.send(calls)

    def on_answer(self, call: RewardCall, seconds: float, cpu_seconds: float, results: list[RewardResult]) -> None:
        """Deliver a call's results, or retry the call if it met an outage or failed as a whole."""
        self.call_seconds += (seconds - self.call_seconds) / 4
        self._cpu_seconds += (cpu_seconds / len(results) - self._cpu_seconds) / 16
        if (delay := results[0].retry_after) is not None:
            self.on_outage(results[0].error or "")
            asyncio.get_running_loop().call_later(delay, self.requeue, call)
            return
        for request in call:
            request.work.seconds += seconds / len(call)
        if self.info.takes_many:
            self._adapt_call_size(len(call), seconds)
        if len(results) != sum(len(request.inputs) for request in call):
            self._fail_or_split(call, results[0])
        elif len(call) == 1:
            call[0].on_results(results)
        else:  # Requests that share a call have one sample each.
            for request, result in zip(call, results, strict=True):
                request.on_results([result])

    def on_process_lost(
        self, running: list[RewardCall], queued: list[RewardCall], failure: RewardResult, timed_out: bool
    ) -> None:
        """Handle a process that crashed or timed out. `running` are the calls that it had begun, `queued` the others.

        If only one request was running, and it timed out or was already being retried, that request fails. Otherwise
        the running requests are split in half, and each half is retried in a process of its own. So a first crash
        never fails a request: the cause may be external, or state that earlier calls have left behind.
        """
        suspects = [request for call in running for request in call]
        self.requeue([request for call in queued for request in call])
        if timed_out and running:
            self._adapt_call_size(len(running[0]), self.spec.timeout)
            for request in suspects:
                request.work.seconds += self.spec.timeout / len(suspects)
        if len(suspects) == 1 and (timed_out or suspects[0].retry_set is not None):
            self._fail_or_split(suspects, failure)
            return
        halves = object(), object()
        for place, request in enumerate(suspects):
            request.retry_set = halves[2 * place // len(suspects)]
            request.may_share_call = False
        self.requeue(suspects)

    def on_outage(self, outage: str) -> None:
        """Report that the reward is waiting for a service that is down."""
        self._report_outage(f"{self.title} waits: {outage}")

    def _fail_or_split(self, call: RewardCall, failure: RewardResult) -> None:
        """Fail a call's only request. If the call had several requests, retry each in a call of its own."""
        if len(call) == 1:
            call[0].on_results([failure] * len(call[0].inputs))
            return
        for request in call:
            request.may_share_call = False
        self.requeue(call)

    def _without_withdrawn(self, requests: Iterable[RewardRequest]) -> list[RewardRequest]:
        """Answer the requests whose work has been withdrawn, and return the others."""
        wanted = []
        for request in requests:
            if request.work.is_withdrawn:
                request.on_results([_WITHDRAWN] * len(request.inputs))
            else:
                wanted.append(request)
        return wanted

    def _take_call(self) -> RewardCall:
        """Take the requests for one call from the front of the queue."""
        call = [self._queue.popleft()]
        if self.info.takes_many and call[0].may_share_call:
            while self._queue and self._queue[0].may_share_call and len(call) < self._call_size:
                call.append(self._queue.popleft())
        return call

    def _max_calls_per_process(self) -> int:
        if self.info.is_async:
            return self.settings.concurrency
        if self.info.takes_many and (not self._queue or self._queue[0].may_share_call):
            return 1  # The requests that wait meanwhile make the next call larger.
        return 1 + int(WORK_AHEAD_SECONDS / max(self.call_seconds, 1e-4))

    def _adapt_call_size(self, size: int, seconds: float) -> None:
        """Halve or double the call size to keep calls well within the time limit, which applies to a whole call."""
        if size > 1 and seconds > self.spec.timeout / 3:
            self._call_size = size // 2
        elif size == self._call_size and seconds < self.spec.timeout / 8:
            self._call_size = min(2 * size, self.settings.batch_size)


def _memory_limit_mb(settings: RewardSettings) -> int | None:
    """Return the limit for one process. By default it is a quarter of the machine's memory, and a model has none."""
    if settings.memory_mb or settings.runs_a_model:
        return settings.memory_mb
    return psutil.virtual_memory().total // 4 // 2**20
