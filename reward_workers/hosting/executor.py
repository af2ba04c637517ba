"""The code that calls a reward's function. It runs in a child process or, for debugging, in the worker.

| The worker sends | The executor answers |
| --- | --- |
| `["load", spec]` | `["loaded", info]` or `["fatal", message]` |
| `["move", on_device]` | `["moved"]` or `["fatal", message]` |
| `["large", {digest: packed}]` | Nothing. It keeps only these large values. `packed` is None for those that it has. |
| `["calls", [sent_at, [[number, inputs, share], …]]]` | `["results", number, seconds, cpu_seconds, results]` for each |
| `["cancel", numbers]` | `["declined", numbers]`, for the async calls that were still running |

The executor also answers `["declined", numbers]` for sync calls that have waited too long behind earlier calls. The
worker then knows that they have not begun, and can drop them or leave them to another process or worker.

Each call has its own answer, so when the process hangs or dies, the worker knows which calls were unfinished. At any
time the executor may also send `["waiting", outage]`, which restarts the time limit, or `["fatal", message]`, which
stops the worker.
"""

import asyncio
import gc
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from infra import usercode
from infra.errors import InputError, ReportedError
from infra.messages.large_values import LargeValues
from infra.messages.sample import Sample
from infra.messages.values import unpack
from infra.serving.waits import WaitTracker, current_share
from reward_workers.functions.calls import RewardInput
from reward_workers.functions.loading import LoadedReward, load_reward
from reward_workers.functions.spec import RewardSpec
from reward_workers.results import RewardResult, from_exception, from_return

_TICK_SECONDS = 0.1
_LONGEST_QUEUE_SECONDS = 0.3


class RewardExecutor:
    """The receiver of a worker's messages for one reward. It loads the reward, calls it, and replies with results."""

    _reward: LoadedReward

    def __init__(self, reply: Callable[[list[Any]], None]) -> None:
        self.needs_event_loop = False
        """Whether an async reward has been loaded. `handle` must then be called from a running event loop."""
        self._reply = reply
        self._waits = WaitTracker(lambda outage: reply(["waiting", outage]))
        self._running: dict[int, tuple[float, asyncio.Task[None]]] = {}
        """The async calls under way, by number: the clock's time at the start of each call, and its task."""
        self._clock = 0.0
        """The seconds in which the event loop was free, and nothing waited for a rate limit or an outage."""
        self._cpu_time = 0.0
        self._last_call_ended = 0.0
        self._large_values: dict[str, LargeValues] = {}

    def handle(self, kind: str, content: Any) -> None:
        """Act on one message. A sync reward's calls run here, in order. An async reward's calls all start at once."""
        if kind == "load":
            self._load(RewardSpec(**content))
        elif kind == "move":
            self._move(content)
        elif kind == "large":
            had = self._large_values
            self._large_values = {digest: had.get(digest) or LargeValues(packed) for digest, packed in content.items()}
        elif kind == "cancel":
            self._cancel(content)
        elif self._reward.info.is_async:
            for number, inputs, share in content[1]:
                current_share.set(share)  # A task gets a copy of the context in which it is created.
                self._running[number] = self._clock, asyncio.create_task(self._call_async(number, inputs))
        else:
            self._call_in_order(*content)

    async def enforce_timeouts(self) -> None:
        """Cancel each async call that exceeds the time limit, and report its failure. This never returns."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._clock += 0 if self._waits.active else _TICK_SECONDS
            for number, (start, task) in list(self._running.items()):
                if self._clock - start > self._timeout + _TICK_SECONDS:
                    self._answer_async(number, self._timeout, [RewardResult.timed_out(self._timeout)])
                    task.cancel()

    def _load(self, spec: RewardSpec) -> None:
        self._timeout = spec.call_timeout
        try:
            self._reward = load_reward(spec, self._waits, lambda message: self._reply(["fatal", message]))
        except InputError as error:
            self._reply(["fatal", str(error)])
            return
        self.needs_event_loop = self._reward.info.is_async
        self._reply(["loaded", asdict(self._reward.info)])

    def _move(self, on_device: bool) -> None:
        if self._reward.move:
            try:
                self._reward.move(on_device)
            except Exception as error:
                self._reply(["fatal", f"its `move({on_device})` failed: {usercode.describe(error)}"])
                return
            if not on_device:
                _release_gpu_memory()
        self._reply(["moved"])

    def _cancel(self, numbers: Sequence[int]) -> None:
        running = [number for number in numbers if number in self._running]
        for number in running:
            self._running.pop(number)[1].cancel()
        self._reply(["declined", running])

    def _call_in_order(self, sent_at: float, calls: Sequence[Any]) -> None:
        for position, (number, inputs, _) in enumerate(calls):
            if self._last_call_ended - sent_at > _LONGEST_QUEUE_SECONDS:
                self._reply(["declined", [number for number, *_ in calls[position:]]])
                return
            self._call(number, inputs)
            self._last_call_ended = time.monotonic()

    def _call(self, number: int, packed_inputs: Sequence[bytes]) -> None:
        start = time.perf_counter()
        inputs = self._unpack_inputs(packed_inputs)
        try:
            returned = self._reward.style.call(inputs)
            if asyncio.iscoroutine(returned):  # An async function behind a plain wrapper works, one call at a time.
                returned = asyncio.run(returned)
            results = self._results_of(returned, inputs)
        except BaseException as error:  # This includes sys.exit().
            results = self._results_of_error(error, inputs)
        signal.alarm(0)  # An alarm that the call has left set would otherwise go off during another call.
        self._reply(["results", number, time.perf_counter() - start, 0.0, results])

    async def _call_async(self, number: int, packed_inputs: Sequence[bytes]) -> None:
        start = time.perf_counter()
        inputs = self._unpack_inputs(packed_inputs)
        try:
            results = self._results_of(await self._reward.style.call(inputs), inputs)
        except BaseException as error:
            results = self._results_of_error(error, inputs)
        self._answer_async(number, time.perf_counter() - start, results)

    def _unpack_inputs(self, packed_inputs: Sequence[bytes]) -> list[RewardInput]:
        inputs = []
        for fields, context in map(unpack, packed_inputs):
            if digest := context.pop("large", None):
                fields = self._large_values[digest].restore(fields)
            inputs.append(RewardInput(Sample(**fields), context))
        return inputs

    def _answer_async(self, number: int, seconds: float, results: list[RewardResult]) -> None:
        """Send a call's results, unless the call has timed out or was cancelled.

        The answer has the event loop's CPU time since the last answer, from which the worker learns how many calls the
        process can really run at once.
        """
        if self._running.pop(number, None):
            now = time.thread_time()
            cpu_seconds = now - self._cpu_time if self._cpu_time else 0.0
            self._cpu_time = now
            self._reply(["results", number, seconds, cpu_seconds, results])

    def _results_of(self, returned: Any, inputs: Sequence[RewardInput]) -> list[RewardResult]:
        """Convert a function's return value into one result for each input, or one failure for the whole call."""
        if not self._reward.style.takes_many:
            has_details = self._reward.style.returns_tuples and isinstance(returned, tuple) and returned
            return [from_return(returned[0] if has_details else returned, None, inputs[0].sample)]
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(inputs):
            return [RewardResult(error=f"returned {returned!r:.100}, not a list of {len(inputs)}")]
        return [
            from_return(value, each.logged_metrics, each.sample) for value, each in zip(values, inputs, strict=True)
        ]

    def _results_of_error(self, error: BaseException, inputs: Sequence[RewardInput]) -> list[RewardResult]:
        """Convert an exception into one failure for the whole call. A ReportedError also stops the worker."""
        if isinstance(error, ReportedError):
            self._reply(["fatal", str(error)])
        result = from_exception(error)
        if result.retry_after is None and (explanation := self._reward.style.explain_failure(inputs)):
            result = result._replace(error=f"{result.error}. {explanation}")
        return [result]


def _release_gpu_memory() -> None:
    """Return freed GPU memory to the driver. torch would keep it for this process, where no other role can use it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
