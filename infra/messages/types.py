"""The project's vocabulary: the messages that the roles send each other.

    producer       --Prompt-------->  agent worker      one for each group
    agent worker   --Trajectory---->  reward workers    one for each sample; the trainer reads it too
    reward worker  --ScoreMessage-->  trainer           one for each sample and pool
    trainer        --Progress------>  every role        one for each change

A prompt is a `Row` of the data. An agent worker answers the prompt several times, and each answer is a rollout. A
rollout produces a `Trajectory`, which holds the `Sample` that rewards see. The samples of one prompt are a group. A
`SampleMeta` in each message says which sample or group the message is about.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeInt
from pydantic_core import from_json

from infra.messages.large_values import LargeValues
from infra.messages.parts import RewardParts
from infra.messages.sample import Chat, Sample

MAX_GROUP_SIZE = 4096
DEFAULT_POOL = "default"

Kind = Literal["train", "eval", "client"]
"""The purpose of a sample: to be trained on, to be evaluated, or to be scored for a client."""
Status = Literal["scored", "failed", "skipped"]
"""The outcome of scoring a sample. "skipped" means that no reward gave the sample a value, and that none failed."""


def _parse_if_text(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleMeta:
    """A sample's metadata: its id, and its place in its group and in the run.

    The producer creates the metadata for a whole group, and `for_sample` derives each sample's. Every later message
    about the sample carries the metadata unchanged, apart from `round`.

        >>> group = SampleMeta(id="train-17", kind="train", group="train-17", number=17, size=8, step=3)
        >>> sample = group.for_sample(index=5, policy_version=2)
        >>> sample.id, sample.group, sample.step
        ('train-17.5', 'train-17', 3)
    """

    id: str
    """The sample's id, such as "train-17.5". On a prompt, this is the group's id."""
    kind: Kind
    group: str = ""
    """The id of the sample's group, such as "train-17"."""
    number: NonNegativeInt = 0
    """The prompt's position, from 0, in the order of training or in the evaluation."""
    index: NonNegativeInt = 0
    """The sample's position in its group, from 0."""
    size: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 1
    """The number of samples in the group."""
    total: NonNegativeInt = 0
    """The number of groups in the evaluation. It is 0 outside an evaluation."""
    step: NonNegativeInt = 0
    """The step that is being evaluated, or that would train on the sample if steps took the prompts in order."""
    policy_version: NonNegativeInt = 0
    """On a prompt, the oldest policy version that may answer. On a sample, the oldest that generated any of it."""
    round: NonNegativeInt = 0
    """How many times the trainer has sent the sample back to be generated or scored again."""
    large: Annotated[str, Field(pattern=r"^[0-9a-f]{0,64}$")] = ""
    """The digest of the row's `LargeValues`, if it has any. The row and its samples then have placeholders."""
    reply: str = ""
    """The id of the client to reply to with the score. It is empty for a run's own samples."""
    deadline: FiniteFloat = 0.0
    """The Unix time after which the client no longer waits, or 0 for no deadline."""
    chosen: Annotated[tuple[str, ...], BeforeValidator(_parse_if_text)] = ()
    """The names of the rewards that a client wants. If it is empty, all rewards run."""

    @property
    def is_greedy(self) -> bool:
        """Whether the sample is decoded greedily, as it is in an evaluation with one sample for each prompt."""
        return self.kind == "eval" and self.size == 1

    def for_sample(self, index: int, policy_version: int) -> "SampleMeta":
        """Return the metadata of the group's sample at `index`, which `policy_version` generated."""
        return replace(self, id=f"{self.group}.{index}", index=index, policy_version=policy_version)


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """One row of a data set, with the columns that rewardstream knows under their standard names.

    The line `{"prompt": "2+2?", "ground_truth": "4", "topic": "sums"}` of a data file becomes:

        >>> row = Row(prompt="2+2?", ground_truth="4", extra={"topic": "sums"})
    """

    prompt: str | Chat
    """Text, or a list of chat messages."""
    ground_truth: Any = None
    """What rewards compare a response with, such as an answer or a test program."""
    data_source: str | None = None
    """A name for where the row is from. A reward can be limited to some data sources."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The row's other columns."""

    def fields(self) -> dict[str, Any]:
        """Return the row's fields by name, without copying their values. A `Sample` has fields of the same names."""
        return {name: getattr(self, name) for name in self.__slots__}


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """The producer's request that an agent worker generate a group of `meta.size` samples for one row."""

    meta: SampleMeta
    row: Row


@dataclass(frozen=True, slots=True, kw_only=True)
class Trajectory:
    """The result of one rollout: the sample for rewards to score, and the tokens for the trainer to learn from.

    A client submits its finished samples as trajectories too.

        >>> meta = SampleMeta(id="train-17.5", kind="train", group="train-17", number=17, index=5, size=8)
        >>> trajectory = Trajectory(meta=meta, sample=Sample(prompt="2+2?", response="4", ground_truth="4"))
        >>> trajectory.sample.messages
        [{'role': 'user', 'content': '2+2?'}, {'role': 'assistant', 'content': '4'}]
    """

    meta: SampleMeta
    status: Literal["generated", "failed"] = "generated"
    """A rollout that fails still produces a trajectory, so that nobody waits for the sample."""
    sample: Sample
    error: str | None = None
    """Why the rollout failed."""
    traceback: str | None = None
    tokens: bytes = b""
    """The result of `Tokens.pack`: the token ids and their log-probabilities. It is empty for a client's sample."""
    fixed_reward: FiniteFloat | None = None
    """The sample's reward, if the agent has crashed and has a number for that case. It overrides the pools' scores."""
    large_values: LargeValues | None = None
    """The values that `meta.large` names, once the trainer has read them. They are no part of the entry."""

    @classmethod
    def failed(cls, meta: SampleMeta, error: str) -> "Trajectory":
        """Return a failed trajectory with an empty sample."""
        return cls(meta=meta, status="failed", sample=Sample(), error=error)


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreMessage:
    """One pool's score for one sample. A pool is a set of rewards that the same reward workers serve.

    The pool's manager combines the values of the pool's rewards into `reward`. Here the weights are 1 and 0.5:

        >>> meta = SampleMeta(id="train-17.5", kind="train", group="train-17", number=17, index=5, size=8)
        >>> values = {"correct": 1.0, "format": 1.0}
        >>> ScoreMessage(meta=meta, pool="default", status="scored", reward=1.5, rewards=values).report()
        {'status': 'scored', 'reward': 1.5, 'rewards': {'correct': 1.0, 'format': 1.0}, 'metrics': {}, 'error': None}
    """

    meta: SampleMeta
    pool: str
    pools: NonNegativeInt = 1
    """The number of pools whose scores add up to the sample's reward. It is 0 in the score of a shadow pool."""
    fingerprint: str = ""
    """A digest of the code and settings of the pool's rewards. It shows when the rewards have changed."""
    status: Status
    reward: FiniteFloat | None = None
    """The pool's combined value. It is a number if the status is "scored", and otherwise None."""
    rewards: dict[str, FiniteFloat | None] = field(default_factory=dict)
    """The value of each reward, by name, before weighting. A reward that gave no value has None."""
    parts: RewardParts | None = None
    """The values for single replies and tokens, if a reward has given any. A client's score has none."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Further values that the rewards or the manager returned, for reporting only."""
    failed: list[str] = field(default_factory=list)
    """The names of the rewards that failed."""
    error: str | None = None
    """Why the sample failed."""
    traceback: str | None = None

    def __post_init__(self) -> None:
        if (self.status == "scored") != (self.reward is not None):
            raise ValueError(f"a score that is {self.status} cannot have the reward {self.reward}")

    def with_fixed_reward(self, reward: float, error: str | None = None) -> "ScoreMessage":
        """Return the score of a sample whose agent has crashed with `error`, and has a `reward` for that case."""
        return replace(self, status="scored", reward=reward, parts=None, failed=[], error=error, traceback=None)

    def report(self) -> dict[str, Any]:
        """Return the fields that are written, with the sample's `id`, as one line of a file of scores."""
        return {name: getattr(self, name) for name in ("status", "reward", "rewards", "metrics", "error")}


def _split_if_text(value: Any) -> Any:
    return value.split() if isinstance(value, str) else value


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """The trainer's announcement of where the run stands. Each announcement replaces the earlier ones.

    After 3 steps of 8 groups, with a lookahead of 1, the prompts for steps 4 and 5 may be generated:

        >>> progress = Progress(policy_version=3, weights="000003-9f2c", admit_until=40)
    """

    policy_version: NonNegativeInt
    """The number of steps that have been trained."""
    weights: Annotated[str, Field(pattern=r"^[\w-]*$")] = ""
    """The publication id of the current weights. It stays the same after a step that did not change the weights."""
    admit_until: NonNegativeInt = 0
    """The limit on admission: the producer may send the prompts whose `number` is lower."""
    dropped: NonNegativeInt = 0
    """The number of groups that dynamic sampling has dropped and replaced so far."""
    stragglers: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_split_if_text)] = ()
    """The prompts that no step has used yet, although steps have used later ones, in ascending order."""
    used_until: NonNegativeInt = 0
    """If there are stragglers, steps have used all other prompts whose `number` is lower. Otherwise it is 0."""
    phase: Literal["train", "eval", "done"] = "train"
    """Whether the trainer is training, is waiting for an evaluation of `policy_version`, or has finished."""
