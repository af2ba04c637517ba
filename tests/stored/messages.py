"""The messages whose entries are in `2/entries.msgpack`. Each has something that release 0.1 did not have."""

from dataclasses import replace

import numpy as np

from infra.messages.large_values import take_out
from infra.messages.parts import RewardParts, as_floats
from infra.messages.sample import Sample
from infra.messages.tokens import Tokens
from infra.messages.types import Progress, Prompt, Row, SampleMeta, ScoreMessage, Trajectory

WHOLE_ROW = Row(prompt="é?", ground_truth="t" * 5000, extra={"tests": list(range(2000)), "k": 1})
TREE = Tokens(
    ids=np.array([7, 8, 3, 9, 4], "<i4"),
    mask=np.array([False, False, True, False, True]),
    log_probs=np.array([-0.5, -0.25], "<f4"),
    branches=np.array([[3, 0]], "<i4"),
)

_META = SampleMeta(id="train-3.0", kind="train", group="train-3", number=3, step=2, policy_version=1)
_QUESTION = {"role": "user", "content": "q"}
_BRANCHES = [[_QUESTION, {"role": "assistant", "content": text}] for text in ("a", "b</think>c")]
_SAMPLE = Sample(
    messages=_BRANCHES[-1], branches=_BRANCHES, turn_rewards=[0.0, 1.0], reply_lengths=[1, 1], starts_in_thought=True
)
_PARTS = RewardParts(
    per_turn=[0.0, 1.0], per_token=as_floats([0.5, -2]), token_rewards=["t"], teachers=[as_floats([1, -4])]
)

MESSAGES = {
    "tree": Trajectory(meta=_META, sample=_SAMPLE, tokens=TREE.pack()),
    "crashed": Trajectory(meta=_META, sample=Sample(response="a", stop_reason="error"), fixed_reward=-1, error="why"),
    "chosen": Trajectory(
        meta=SampleMeta(id="c-0.0", kind="client", reply="red@c", chosen=("a", "é")), sample=Sample(response="a")
    ),
    "parts": ScoreMessage(meta=_META, pool="p", status="scored", reward=1.0, rewards={"t": -0.75}, parts=_PARTS),
    "stragglers": Progress(policy_version=2, weights="000002-ab", admit_until=12, stragglers=(2, 4), used_until=6),
}


def large_prompt():
    """Return the prompt for `WHOLE_ROW`, and the large values that were taken out of it."""
    row, values = take_out(WHOLE_ROW.fields())
    return Prompt(meta=replace(_META, id="train-3", large=values.digest), row=Row(**row)), values
