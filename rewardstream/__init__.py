"""Reinforcement learning for language models, with scoring as its own service.

This package is the public API. Its exports load on first use, so importing it never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent_workers.conversation import Conversation
    from agent_workers.recording.transcript import Reply
    from agent_workers.tools.toolbox import Tools
    from infra.errors import InputError, RunError, ServerError, Unavailable
    from infra.messages.reward_values import PerToken, PerTurn
    from infra.messages.sample import Sample
    from infra.serving.chat_model import ChatModel
    from reward_workers.builtins.code.reward import passes_tests
    from reward_workers.managers import manager
    from rewardstream.scoring.client import Client
    from rewardstream.scoring.score import Score

__all__ = [
    "ChatModel",
    "Client",
    "Conversation",
    "InputError",
    "PerToken",
    "PerTurn",
    "Reply",
    "RunError",
    "Sample",
    "Score",
    "ServerError",
    "Tools",
    "Unavailable",
    "manager",
    "passes_tests",
]

_MODULES = {
    "ChatModel": "infra.serving.chat_model",
    "Client": "rewardstream.scoring.client",
    "Conversation": "agent_workers.conversation",
    "InputError": "infra.errors",
    "PerToken": "infra.messages.reward_values",
    "PerTurn": "infra.messages.reward_values",
    "Reply": "agent_workers.recording.transcript",
    "RunError": "infra.errors",
    "Sample": "infra.messages.sample",
    "Score": "rewardstream.scoring.score",
    "ServerError": "infra.errors",
    "Tools": "agent_workers.tools.toolbox",
    "Unavailable": "infra.errors",
    "manager": "reward_workers.managers",
    "passes_tests": "reward_workers.builtins.code.reward",
}


def _load_export(name: str) -> Any:
    """Import a public name from the module that defines it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'rewardstream' has no attribute {name!r}")
    from rewardstream.name_clashes import check_not_hidden

    package = _MODULES[name].partition(".")[0]
    needed = ["reward_workers", "producers"] if package == "rewardstream" else [package]
    check_not_hidden("infra", *needed)
    return getattr(importlib.import_module(_MODULES[name]), name)


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept every misspelt name.
    __getattr__ = _load_export
