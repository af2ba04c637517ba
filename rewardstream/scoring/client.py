"""`Client`, with which a Python program has samples scored."""

import asyncio
import atexit
import concurrent.futures
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from infra.errors import InputError, RunError
from infra.messages.sample import Sample
from infra.tasks import race
from rewardstream.scoring import adapters
from rewardstream.scoring.link import ScoreAll, ScoringLink
from rewardstream.scoring.score import Score

if TYPE_CHECKING:
    from rewardstream.scoring.redis_link import RedisLink


class Client:
    """A handle for scoring samples on reward workers. Any number of threads and event loops may share a client.

    with Client.start(rewards={"math": "math"}, workers=2) as client:
        [score] = client.score([Sample(prompt="2+2?", response="4", ground_truth="4")])
    """

    def __init__(self, link: ScoringLink[Any]) -> None:
        """Use `Client.start` or `Client.connect` instead."""
        self._link = link
        self._lock = threading.Lock()
        self._thread: _ScoringThread | None = None
        self._closed = False

    @classmethod
    def start(
        cls, rewards: Mapping[str, str | Mapping[str, Any]], workers: int = 1, *, patience: float = 120, **scoring: Any
    ) -> Self:
        """Start a Redis and reward workers, which stop when the client is closed or the program exits.

        Each value of `rewards` is a `use`, or a mapping with a reward's keys, as in a config. Further keywords are keys
        of the config's `scoring`, such as `manager`. Raises InputError if a reward cannot be loaded.
        """
        _check_patience(patience)
        client = cls(_import_redis_link().to_own_workers(rewards, {"workers": workers, **scoring}, patience))
        client._running_thread().ready.result()
        return client

    @classmethod
    def connect(
        cls,
        url: str,
        run: str = "default",
        *,
        patience: float = 120,
        token: str | None = None,
        rewards: Sequence[str] | None = None,
    ) -> Self:
        """Use reward workers that are already running. The client connects when it first scores.

        `url` is either the HTTP address of `rewardstream serve`, with your team's `token`, or that of a Redis, with the
        name of the `run` that the workers serve. `rewards` names the rewards to run, if not all of them should.
        """
        _check_patience(patience)
        chosen = () if rewards is None else _checked_names(rewards)
        if not str(url).lower().startswith(("http://", "https://")):
            if token is not None:
                raise InputError("a token is for a server, whose URL starts with http:// or https://")
            return cls(_import_redis_link().to_running_workers(url, run, patience, chosen))
        if run != "default":
            raise InputError("a server's own config names its run. Leave `run` out, and give a token as `token=`")
        from rewardstream.scoring.http_link import HttpLink

        return cls(HttpLink(url, token, patience, chosen))

    def score(self, samples: Iterable[Sample]) -> list[Score]:
        """Return one score for each sample, in order. Neighbouring samples with the same prompt are a group.

        If a reward fails, the sample's score has the status "failed". If no score has come for `patience` seconds, all
        remaining samples get that status.
        """
        future = self._submit(samples)
        try:
            return future.result()
        finally:
            future.cancel()

    async def ascore(self, samples: Iterable[Sample]) -> list[Score]:
        """Return one score for each sample, as `score` does, without blocking the event loop."""
        return await asyncio.wrap_future(self._submit(samples))

    def for_verl(self, *, on_failure: float | Literal["raise"]) -> Callable[..., Any]:
        """Return an async `compute_score` for verl.

        verl needs a number for every sample, so a failed sample gets the number `on_failure`, or raises RunError.
        """
        return adapters.for_verl(self.ascore, self._link.can_send, on_failure)

    def for_trl(
        self, *, on_failure: float | Literal["raise"] | None, ground_truth: str = "ground_truth"
    ) -> Callable[..., list[float | None]]:
        """Return a reward function for TRL's `GRPOTrainer`. `ground_truth` names a column of the data set.

        TRL has no failed samples, so a failed sample gets the value `on_failure`, or raises RunError. TRL takes None to
        mean that the reward does not apply.
        """
        return adapters.for_trl(self.score, self._link.can_send, on_failure, ground_truth)

    def close(self) -> None:
        """Stop what the client has started. Calls that are still waiting raise RunError."""
        with self._lock:
            self._closed = True
        if self._thread:
            self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, samples: Iterable[Sample]) -> "concurrent.futures.Future[list[Score]]":
        prepared = self._link.prepare(list(samples))
        return self._running_thread().submit(prepared)

    def _running_thread(self) -> "_ScoringThread":
        """Return the thread that scores, and start one if necessary."""
        with self._lock:
            if self._closed:
                raise RunError("the client is closed")
            thread = self._thread
            was_forked = thread is not None and thread.pid != os.getpid()  # A fork does not copy threads.
            can_reconnect = thread is not None and thread.ended.done() and self._link.can_reconnect
            if thread is None or was_forked or can_reconnect:
                thread = self._thread = _ScoringThread(self._link)
            return thread


class _ScoringThread:
    """A thread with an event loop that does all the work of one client."""

    def __init__(self, link: ScoringLink[Any]) -> None:
        self.pid = os.getpid()
        self.ready: concurrent.futures.Future[ScoreAll[Any]] = concurrent.futures.Future()
        """Done when samples can be submitted. Its result is the function that scores them."""
        self.ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when the thread has stopped. Its exception says why."""
        self._closing: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._waiting: set[concurrent.futures.Future[Any]] = {self.ready}
        for future in (self.ready, self.ended, self._closing):
            future.set_running_or_notify_cancel()  # A waiter that is cancelled then cannot cancel the future.
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=(link,), name="rewardstream", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, prepared: Any) -> "concurrent.futures.Future[list[Score]]":
        """Start to score the samples that the link has prepared. Cancelling the returned future cancels the work."""
        outcome: concurrent.futures.Future[list[Score]] = concurrent.futures.Future()

        async def score() -> None:
            score_all = await asyncio.wrap_future(self.ready)
            scores = await score_all(prepared)
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(scores)

        with self._lock:
            if self.ended.done():
                self.ended.result()  # This raises the reason.
            self._waiting.add(outcome)
            task = asyncio.run_coroutine_threadsafe(score(), self._loop)

        def settle(_: object) -> None:
            """Pass a cancellation from the caller to the task, or an error from the task to the caller."""
            self._waiting.discard(outcome)
            if not task.done() and outcome.cancelled() and not self.ended.done():
                task.cancel()
            elif task.done() and not task.cancelled() and (error := task.exception()) and not outcome.done():
                outcome.set_exception(error)

        task.add_done_callback(lambda done: None if done.cancelled() else settle(done))
        outcome.add_done_callback(settle)
        return outcome

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.pid == os.getpid():
            with self._lock:
                if not self._closing.done():
                    self._closing.set_result(None)
            self._thread.join()

    def _run(self, link: ScoringLink[Any]) -> None:
        """Serve until the client is closed or scoring fails, and then fail every call that still waits."""

        async def serve() -> None:
            await race(link.serve(self.ready.set_result), asyncio.wrap_future(self._closing))

        cause: BaseException = RunError("the client is closed")
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(serve())
            except Exception as error:
                cause = error
            with self._lock:
                self.ended.set_exception(cause)
        for future in list(self._waiting):
            if not future.done():
                future.set_exception(cause)


def _check_patience(patience: float) -> None:
    if not 0 < patience < math.inf:
        raise InputError("patience must be a number of seconds above 0")


def _checked_names(rewards: Sequence[str]) -> tuple[str, ...]:
    if isinstance(rewards, str | Mapping) or not rewards or not all(isinstance(name, str) for name in rewards):
        raise InputError('rewards must be a list of names from the config of the workers, such as ["math"]')
    return tuple(dict.fromkeys(rewards))


def _import_redis_link() -> type["RedisLink"]:
    """Import the link through Redis, whose packages the light install for verl and TRL leaves out."""
    try:
        from rewardstream.scoring.redis_link import RedisLink
    except ModuleNotFoundError as error:
        raise InputError(
            f"this install of rewardstream scores only over HTTP, because it lacks the package {error.name!r}. "
            "For Client.start or a Redis URL, run this in a checkout: pip install './deploy/client[redis]'"
        ) from error
    return RedisLink
