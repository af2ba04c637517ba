"""Keeping one vLLM server on the newest weights.

The server's weight version is the id of the publication that it serves, and is set only after the weight probe has
confirmed the load. Every agent worker reads the version before a request, so a server that has restarted is never
taken for current. The first worker to find a server out of date updates it under a lock in Redis, so each publication
is loaded once.
"""

import asyncio
import json
import logging
from pathlib import Path
from typing import NamedTuple

from agent_workers.backends import vllm_control
from agent_workers.backends.vllm_control import COMPLETIONS, LOAD_SECONDS, ReplicaUnavailable, VllmControl
from agent_workers.generation import BackendContext
from infra.coordination.device_sharing import GENERATE, device_owner
from infra.coordination.lock import locked
from infra.coordination.replica_name import replica_name
from infra.errors import RunError
from infra.messages.types import Progress
from infra.models.pretrained import ADAPTER_CONFIG
from infra.serving.replicas import Replica
from infra.serving.responses import HttpResponse
from infra.serving.retries import ResponseKind, classify
from infra.serving.transport import HttpRequest, Transport
from infra.serving.waits import WaitTracker
from infra.settings.schema import RolloutSettings
from infra.tasks import race
from infra.weights.probe import Probe, ProbeReading

log = logging.getLogger(__name__)

_READING_EXPIRY_SECONDS = 24 * 3600
_MAX_UPDATE_ATTEMPTS = 3


class ServedPolicy(NamedTuple):
    """The policy that a replica was serving when it was last checked."""

    policy_version: int
    model: str
    """The name by which requests ask for it: the base model's, or the adapter's."""
    context: int
    """The most tokens that a request and its reply may have together."""


class PolicyReplica:
    """One vLLM server of the policy, as one agent worker checks, updates and uses it."""

    def __init__(self, replica: Replica, transport: Transport, context: BackendContext) -> None:
        """`transport` is for generation. Checks and updates have a transport of their own, and never wait behind it."""
        self._replica = replica
        self._transport = transport
        self._broker = context.broker
        self._publications = context.publications
        self._rollout = context.config.rollout
        self._is_colocated = context.config.mode.colocate
        self._waits = WaitTracker.for_outages(context.on_outage)
        self._control_transport = Transport(self._rollout.api_key_env, None, self._waits)
        self._control = VllmControl(replica, self._control_transport)
        name = replica_name(replica.url, context.config)
        self._lock_key, self._reading_key = self._broker.keys.replica(name), self._broker.keys.reading(name)

        self._next_check: asyncio.Future[ServedPolicy | None] | None = None
        self._check_wanted = asyncio.Event()
        self._check_failed = asyncio.Event()
        self._control_lock = asyncio.Lock()
        self._device_granted = asyncio.Event()
        if not self._is_colocated:
            self._device_granted.set()
        self._was_unavailable = False
        self._unfinished_updates = 0
        self._served: ServedPolicy | None = None
        self._served_publication_id = ""

    async def check(self) -> ServedPolicy | None:
        """Wait until the server has the newest weights, and return what it serves, or None if it is unavailable.

        Calls that are made at the same time share one check.
        """
        check = self._next_check = self._next_check or asyncio.get_running_loop().create_future()
        self._check_wanted.set()
        await asyncio.wait([check], timeout=vllm_control.RESPONSE_SECONDS)
        if check.done():
            return check.result()
        if not self._waits.active:  # A wait for a file descriptor is not the server's fault.
            self._replica.back_off("is slow to load the weights, or hangs", LOAD_SECONDS)
            self._was_unavailable = True  # The next check that succeeds ends the back-off.
        return None

    async def complete(self, body: dict[str, object]) -> HttpResponse | None:
        """Send a completion request. It may take any time, but returns None as soon as the server fails a check."""
        request = HttpRequest("POST", COMPLETIONS, json.dumps(body).encode())
        exchange = asyncio.ensure_future(self._transport.exchange(self._replica, request))
        await race(exchange, self._check_failed.wait())
        return None if exchange.cancelled() else exchange.result()

    async def passes_canary(self, served: ServedPolicy) -> bool:
        """Return whether the server answers the smallest request there is."""
        response = await self.complete({"model": served.model, "prompt": [0], "max_tokens": 1})
        return classify(response) is ResponseKind.SUCCESS

    async def serve(self) -> None:
        """Check the server when a caller asks, when weights are published, and every few seconds, until cancelled.

        Nothing here waits for the trainer, which may itself be waiting for the device that a caller holds.
        """
        while True:
            while not self._device_granted.is_set():
                await race(self._device_granted.wait(), asyncio.sleep(vllm_control.CHECK_SECONDS))
                await self._sleep_unless_granted()
            self._check_wanted.clear()
            check, self._next_check = self._next_check, None
            progress = self._publications.latest
            async with self._control_lock:
                served = await self._bring_up_to_date(progress) if progress.weights else None
            if check:
                check.set_result(served)
            await race(
                self._check_wanted.wait(),
                self._publications.wait_for_change(progress),
                asyncio.sleep(vllm_control.CHECK_SECONDS),
            )

    async def set_device_granted(self, granted: bool) -> None:
        """Note whether generation has the device in colocate mode, and put the server to sleep if it does not.

        Every worker does this. A worker that is still generating wakes the server, and puts it to sleep later.
        """
        if granted:
            self._device_granted.set()
            return
        self._device_granted.clear()
        async with self._control_lock, locked(self._broker, self._lock_key):
            try:
                await self._control.sleep()
            except ReplicaUnavailable:
                self._was_unavailable = True

    async def close(self) -> None:
        await self._control_transport.close()

    async def _sleep_unless_granted(self) -> None:
        """Put the server to sleep if it is awake while another role has the device, as it is after a restart."""
        try:
            if not self._device_granted.is_set() and not await self._control.is_asleep():
                async with self._control_lock, locked(self._broker, self._lock_key):
                    if await device_owner(self._broker) != GENERATE:
                        await self._control.sleep()
        except ReplicaUnavailable:
            self._was_unavailable = True

    async def _bring_up_to_date(self, progress: Progress) -> ServedPolicy | None:
        """Wake and update the server as needed. Return None if it is unavailable, or if `progress` is out of date."""
        try:
            is_outdated = await self._control.weight_version() != progress.weights
            if is_outdated or (self._is_colocated and await self._control.is_asleep()):
                async with locked(self._broker, self._lock_key):
                    served_id = await self._control.weight_version()
                    if not await self._publications.may_replace(served_id, progress):
                        return None
                    if await self._control.is_asleep():
                        await self._control.wake_up()
                    if served_id != progress.weights:
                        await self._update(progress)
            if self._was_unavailable:
                self._was_unavailable = False
                self._replica.end_backoff()
            return await self._served_policy(progress)
        except FileNotFoundError:
            await self._publications.check_missing_weights(progress)
        except ReplicaUnavailable:
            self._was_unavailable = True
            self._check_failed.set()
            self._check_failed = asyncio.Event()
        return None

    async def _update(self, progress: Progress) -> None:
        """Make the server load a publication. The caller holds the replica's lock in Redis."""
        async with self._publications.reading(progress) as folder:
            if self._unfinished_updates == _MAX_UPDATE_ATTEMPTS:
                raise RunError(
                    f"{_MAX_UPDATE_ATTEMPTS} updates in a row have failed. The last time, {self._replica.last_error}"
                )
            self._unfinished_updates += 1
            await self._control.set_weight_version("loading")
            await self._control.pause()
            model = await self._load(progress.weights, folder)
            await self._control.reset_prefix_cache()
            await self._control.resume()
            await self._verify(model, folder)
            await self._control.set_weight_version(progress.weights)
        self._unfinished_updates = 0
        log.info("%s serves version %d", self._replica.url, progress.policy_version)

    async def _load(self, publication_id: str, folder: Path) -> str:
        """Load the weights or the adapter in the folder, and return the name under which they are served."""
        models = await self._control.models()
        for name in models.adapters:
            await self._control.unload_adapter(name)
        if (folder / ADAPTER_CONFIG).exists():
            await self._control.load_adapter(publication_id, folder)
            return publication_id
        await self._control.reload_weights(folder)
        return models.base

    async def _verify(self, model: str, folder: Path) -> None:
        """Run the weight probe. Raises RunError unless the server gives the log-probabilities that training needs."""
        probe = Probe.load(folder)
        if not probe.passages:
            raise RunError(f"{folder} has no weight probe. Give the trainer this worker's rollout.backend")
        # The passages are sent one by one, since a server repeats an answer exactly only in the same batch.
        responses = [await self._control.score_passage(model, ids) for ids in probe.passages]
        log_probs = [value for response in responses for value in response.prompt_log_probs]
        stored = await self._broker.call("GET", self._reading_key)
        last_reading = ProbeReading.model_validate_json(stored) if stored else None
        if problem := probe.problem(log_probs, last_reading):
            raise RunError(f"{self._replica.url} does not serve the weights in {folder}: {problem}")
        reading = probe.reading(log_probs, last_reading)
        await self._broker.call("SET", self._reading_key, reading.model_dump_json(), "EX", _READING_EXPIRY_SECONDS)
        if responses[-1].sampled_log_prob < -1e-3 and _reshapes_the_distribution(self._rollout):
            raise RunError(
                f"{self._replica.url} gives log-probabilities from before the temperature and the other sampling "
                "settings. Start it with --logprobs-mode processed_logprobs"
            )

    async def _served_policy(self, progress: Progress) -> ServedPolicy:
        """Describe a server that is up to date. The server is asked for its models once for each publication."""
        if self._served is None or self._served_publication_id != progress.weights:
            models = await self._control.models()
            if self._served is None and models.context <= self._rollout.max_new_tokens:
                message = "%s has a context of %d tokens, so replies will be cut before rollout.max_new_tokens"
                log.warning(message, self._replica.url, models.context)
            name = progress.weights if progress.weights in models.adapters else models.base
            self._served = ServedPolicy(progress.policy_version, name, models.context)
            self._served_publication_id = progress.weights
        return self._served._replace(policy_version=progress.policy_version)


def _reshapes_the_distribution(rollout: RolloutSettings) -> bool:
    """Return whether any sampling setting makes the sampled distribution differ from the model's own."""
    settings = rollout.temperature, rollout.top_p, rollout.min_p, rollout.repetition_penalty
    return settings != (1, 1, 0, 1) or rollout.top_k > 0
