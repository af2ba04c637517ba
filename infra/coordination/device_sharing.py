"""Colocate mode, in which the roles share one device.

The trainer grants the device to one owner at a time: `GENERATE`, a pool's `scoring_owner`, or `TRAIN`. An owner may
have several workers. Each worker registers as a holder before it moves its model onto the device, and leaves the
holders after it has moved the model off. The trainer grants the device to the next owner only when no holder is left.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, NamedTuple

from infra.streams.broker import Broker

GENERATE = "generate"
TRAIN = "train"


_Action = Literal["set", "join", "renew", "leave", "look"]


class _DeviceState(NamedTuple):
    """The state of the shared device, as `device.lua` returns it."""

    owner: str
    """The owner to which the device is granted. It is empty between two grants."""
    holders: int
    last_change: bytes
    """The id of the newest entry in the stream of changes."""


def scoring_owner(pool: str) -> str:
    """Return the owner name under which a pool's reward workers get the device."""
    return f"score:{pool}"


async def grant_device(broker: Broker, owner: str) -> None:
    """Take the device from its current owner, wait until every holder has left or died, and grant it to `owner`."""
    state = await _run_script(broker, "set", owner="")
    while state.holders:
        await broker.read_after(broker.keys.device_changes, state.last_change, broker.lease / 6)
        state = await _run_script(broker, "look")
    await _run_script(broker, "set", owner)


async def device_owner(broker: Broker) -> str:
    """Return the owner to which the device is granted, or "" if there is none."""
    return (await _run_script(broker, "look")).owner


@contextlib.asynccontextmanager
async def holding_device(broker: Broker, owner: str) -> AsyncIterator[None]:
    """Wait until the device is granted to `owner`, and be one of its holders while this context is open.

    After an exception the model may still be on the device, so the holder stays registered until its lease ends.
    """
    holder = secrets.token_hex(8)

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(broker.lease / 6)
            await _run_script(broker, "renew", owner, holder)

    while (state := await _run_script(broker, "join", owner, holder)).owner != owner:
        await broker.read_after(broker.keys.device_changes, state.last_change)
    renewing = asyncio.create_task(keep_renewing())
    try:
        yield
    finally:
        renewing.cancel()
        await asyncio.wait([renewing])  # Otherwise a last renewal could arrive after the holder has left.
    await _run_script(broker, "leave", owner, holder)


class SharedDevice:
    """One worker's access to the shared device. It moves the worker's model on and off as the grants come and go.

    `move(True)` must put the model on the device, and `move(False)` must take it off.
    """

    def __init__(self, broker: Broker, owner: str, move: Callable[[bool], Awaitable[None]]) -> None:
        self._broker, self._owner, self._move = broker, owner, move
        self._is_granted = False
        self._users = 0
        self._change = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def device(self) -> AsyncIterator[None]:
        """Wait until the model is on the device, and keep it there while this context is open."""
        async with self._change:
            await self._change.wait_for(lambda: self._is_granted)
            self._users += 1
        try:
            yield
        finally:
            async with self._change:
                self._users -= 1
                self._change.notify_all()

    async def serve(self) -> None:
        """Follow the trainer's grants until cancelled. This must be running for `device` to return."""
        while True:
            async with holding_device(self._broker, self._owner):
                await self._use_one_grant()

    async def _use_one_grant(self) -> None:
        await self._move(True)
        async with self._change:
            self._is_granted = True
            self._change.notify_all()
        while (state := await _run_script(self._broker, "look")).owner == self._owner:
            await self._broker.read_after(self._broker.keys.device_changes, state.last_change)
        async with self._change:
            self._is_granted = False
            await self._change.wait_for(lambda: not self._users)
        await self._move(False)


async def _run_script(broker: Broker, action: _Action, owner: str = "", holder: str = "") -> _DeviceState:
    keys = [broker.keys.device_changes, broker.keys.holders, broker.keys.state, broker.keys.clock]
    current, holders, last_change = await broker.script("device", keys, [action, owner, holder, broker.lease_ms])
    return _DeviceState(current.decode(), holders, last_change)
