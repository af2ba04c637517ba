"""Reinforcement learning for language models, with scoring as its own service.

This package is the public API. Its exports load on first use, so importing it never imports torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infra.messages.sample import Sample

__all__ = ["Sample"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rewardstream' has no attribute {name!r}")
    from rewardstream.shadowing import check_not_shadowed

    check_not_shadowed("infra")
    from infra.messages.sample import Sample

    return Sample
