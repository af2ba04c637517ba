"""A rollout's token ids: the exchanges with the backend, and the tree of tokens that they form together."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from agent_workers.generation import Completion
from infra.messages.tokens import Tokens


@dataclass(frozen=True, slots=True, eq=False)
class Exchange:
    """One prompt and its completion. It holds only its new ids, so memory grows only with the tokens."""

    previous: "Exchange | None"
    """The exchange whose ids the prompt starts with."""
    context: Sequence[int]
    """The rest of the prompt."""
    completion: Completion
    length: int
    """The number of ids from the start of the prompt to the end of the completion."""

    @classmethod
    def after(cls, previous: "Exchange | None", prompt: tuple[int, ...], completion: Completion) -> "Exchange":
        context = array("i", prompt[previous.length :] if previous else prompt)
        return cls(previous, context, completion, len(prompt) + len(completion.ids))

    def ids(self) -> tuple[int, ...]:
        """Return the whole prompt, followed by the completion."""
        runs: list[Sequence[int]] = []
        exchange: Exchange | None = self
        while exchange:
            runs += [exchange.completion.ids, exchange.context]
            exchange = exchange.previous
        return tuple(chain.from_iterable(reversed(runs)))


def to_tokens(exchanges: Sequence[Exchange]) -> Tokens:
    """Merge exchanges, which are in the order of time, into one tree.

    A prompt reuses the ids that the tree already has. Sampled ids are always added, so that each is trained on once.
    """
    tree = _TreeBuilder()
    last_index: dict[Exchange | None, int] = {None: -1}
    for exchange in exchanges:
        parent, known = tree.follow(last_index[exchange.previous], exchange.context)
        tree.append(parent, exchange.context[known:], exchange.completion.ids)
        last_index[exchange] = len(tree.ids) - 1
    log_probs = [value for exchange in exchanges for value in exchange.completion.log_probs]
    branches = np.array(list(tree.branches.items()), "<i4").reshape(-1, 2)
    return Tokens(np.array(tree.ids, "<i4"), np.array(tree.mask), np.array(log_probs, "<f4"), branches)


class _TreeBuilder:
    """The arrays of `Tokens` while they grow. The index -1 stands for the start of a prompt."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.mask: list[bool] = []
        self.branches: dict[int, int] = {}
        """For the index of each branch's first id, the index of the id that it follows."""
        self._branch_starts: dict[tuple[int, int], int] = {}

    def follow(self, index: int, ids: Sequence[int]) -> tuple[int, int]:
        """Go from `index` along the ids as far as the tree has them. Return the index reached, and their number."""
        for known, token in enumerate(ids):
            following = index + 1
            if following < len(self.ids) and self.ids[following] == token and following not in self.branches:
                index = following
            elif (index, token) in self._branch_starts:
                index = self._branch_starts[index, token]
            else:
                return index, known
        return index, len(ids)

    def append(self, parent: int, context: Sequence[int], sampled: Sequence[int]) -> None:
        start = len(self.ids)
        self.ids += [*context, *sampled]
        self.mask += [False] * len(context) + [True] * len(sampled)
        if parent != start - 1:
            self.branches[start] = parent
            self._branch_starts.setdefault((parent, self.ids[start]), start)
