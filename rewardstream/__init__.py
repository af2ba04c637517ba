"""Reinforcement learning for language models, with scoring as its own service.

This package is the public API. Its exports load on first use, so importing it never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infra.errors import InputError, RunError, Unavailable
    from infra.messages.sample import Sample
    from reward_workers.managers import manager
    from rewardstream.client import Client, Score

__all__ = ["Client", "InputError", "RunError", "Sample", "Score", "Unavailable", "manager"]

_HOMES = {
    "Client": "rewardstream.client",
    "InputError": "infra.errors",
    "RunError": "infra.errors",
    "Sample": "infra.messages.sample",
    "Score": "rewardstream.client",
    "Unavailable": "infra.errors",
    "manager": "reward_workers.managers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rewardstream' has no attribute {name!r}")
    from rewardstream.shadowing import check_not_shadowed

    check_not_shadowed("infra", "reward_workers", *(["producers"] if _HOMES[name] == "rewardstream.client" else []))
    return getattr(importlib.import_module(_HOMES[name]), name)
