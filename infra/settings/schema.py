"""Declares every config key, with its type and default. docs/configuration.md explains the keys."""

import re
import shlex
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from infra.messages.types import DEFAULT_POOL, MAX_GROUP_SIZE
from infra.settings.attention import AttentionName
from infra.settings.backends import BACKENDS, BackendName, BackendTraits
from infra.settings.builtin_rewards import reward_traits

ENV_PREFIX = "REWARDSTREAM_"
RESERVED_REWARD_NAMES = frozenset({"mean", "failed"})
_STORE_URL = re.compile(r"(file://)?/|(?!file:)[a-z][a-z0-9+.-]*://[^/?]", re.IGNORECASE)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Text = Annotated[str, Field(min_length=1)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    """The base of every section of the config. A section is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class RedisSettings(Section):
    """The section `redis`: the server through which the roles communicate."""

    url: SecretStr | None = None
    lease: Number = Field(default=30.0, ge=0.5)


class ModelSettings(Section):
    """The section `model`: the model that training starts from."""

    name: Text
    attention: AttentionName = "auto"


class Columns(Section):
    """The section `data.columns`: the names of the columns that hold the prompt, ground truth and data source.

    A dot reaches into a nested column. A column that is named here must be in every row.
    """

    prompt: Text = "prompt"
    ground_truth: Text | None = None
    data_source: Text | None = None


class SourceColumns(Section):
    """A source's own `columns`. A key that is left out follows `data.columns`, and null restores the key's default."""

    prompt: Text | None = None
    ground_truth: Text | None = None
    data_source: Text | None = None

    def over(self, shared: Columns) -> Columns:
        """Return the columns to read from the source, given those of `data.columns`."""
        names = shared.model_dump() | self.model_dump(exclude_unset=True)
        return Columns(**{key: name for key, name in names.items() if name is not None})


class Source(Section):
    """A source of rows: a file, or a data set on the Hugging Face hub. In a config, a plain string is a file."""

    file: AbsolutePath | None = None
    hub: Text | None = None
    name: Text | None = None
    split: Text = "train"
    weight: Number | None = Field(default=None, ge=0)
    data_source: Text | None = None
    columns: SourceColumns = SourceColumns()

    @field_validator("data_source")
    @classmethod
    def _check_data_source(cls, name: str | None) -> str | None:
        if name and (not name.isprintable() or any(not part or part != part.strip() for part in name.split("/"))):
            raise ValueError(f"{name!r} cannot be part of a metric's key. Use a name such as maths or openai/gsm8k")
        return name

    @model_validator(mode="after")
    def _check_one_name(self) -> "Source":
        if self.data_source and self.columns.data_source:
            raise ValueError("`data_source` names all the rows, so `columns.data_source` would not be read. Give one")
        return self

    @property
    def location(self) -> str:
        """The file's path, or the data set with its subset and split, for messages."""
        return str(self.file or f"{self.hub} ({', '.join(filter(None, (self.name, self.split)))})")


def _as_source(value: Any) -> Any:
    if isinstance(value, dict) and ("file" in value) == ("hub" in value):
        raise ValueError("expected a file's path, or {hub: OWNER/NAME, name: SUBSET, split: SPLIT}")
    return {"file": value} if isinstance(value, str | Path) else value


Sources = Annotated[list[Annotated[Source, BeforeValidator(_as_source)]], BeforeValidator(_as_list)]


class DataSettings(Section):
    """The section `data`: the rows to train and evaluate on."""

    train: Sources = Field(min_length=1)
    eval: Sources = []
    columns: Columns = Columns()
    shuffle: bool = True
    max_prompt_tokens: Integer | None = Field(default=None, ge=1)
    overlong: Literal["skip", "error"] = "skip"

    @field_validator("train")
    @classmethod
    def _check_weights(cls, sources: list[Source]) -> list[Source]:
        weighted = [source for source in sources if source.weight]
        plain = [source for source in sources if source.weight is None]
        if weighted and plain:
            raise ValueError(
                f"{weighted[0].location} has a `weight`, and {plain[0].location} has none. "
                "Give every source a weight, or none"
            )
        if not weighted and not plain:
            raise ValueError("every source has the weight 0, so there is nothing to train on")
        return sources

    @field_validator("eval")
    @classmethod
    def _refuse_weights(cls, sources: list[Source]) -> list[Source]:
        if weighted := [source for source in sources if source.weight is not None]:
            raise ValueError(f"{weighted[0].location} has a `weight`, but every row is evaluated once. Remove it")
        return sources

    @property
    def trained_on(self) -> list[Source]:
        """The sources of `train`, apart from those that a weight of 0 switches off."""
        return [source for source in self.train if source.weight != 0]

    @property
    def shares(self) -> list[Fraction]:
        """The share of the prompts that each of `trained_on` gives, or an empty list if the sources have no weights."""
        weights = [Fraction(str(source.weight)) for source in self.train if source.weight]
        return [weight / sum(weights) for weight in weights]

    @property
    def source_truth_columns(self) -> dict[str, list[str]]:
        """The ground truth's columns that sources name for themselves, by the sources' `data_source`, or under ""."""
        columns: dict[str, list[str]] = {}
        for source in (*self.train, *self.eval):
            names = columns.setdefault(source.data_source or "", [])
            if (name := source.columns.ground_truth) and name not in names:
                names.append(name)
        return columns if any(columns.values()) else {}


def _as_devices(value: Any) -> list[int | str]:
    words = [str(device).strip().lower() for device in _as_list(value)]
    if not all(word == "cpu" or word.isdecimal() for word in words):
        raise ValueError("expected numbers of GPUs, such as [0, 1], or `cpu`")
    return [word if word == "cpu" else int(word) for word in words]


Devices = Annotated[list[int | Literal["cpu"]], BeforeValidator(_as_devices)]
Name = Annotated[str, Field(pattern=r"^[\w][\w.-]*$")]


Urls = Annotated[list[Annotated[str, Field(pattern=r"^https?://[^/@]+(/|$)")]], BeforeValidator(_as_list)]
CommandWords = Annotated[
    list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
]


class GatewaySettings(Section):
    """The section `rollout.gateway`: where each agent worker serves the policy to its agents."""

    host: Text = "127.0.0.1"
    port: Integer = Field(default=0, ge=0, le=65535)
    advertised_host: Text | None = None


class RolloutSettings(Section):
    """The section `rollout`: how agent workers generate samples from the policy."""

    devices: Devices = []
    backend: BackendName = "transformers"
    dtype: Literal["bfloat16", "float32"] | None = None
    urls: Urls = []
    api_key_env: Text | None = None
    replicas: Integer = Field(default=1, ge=1)
    command: CommandWords = ["vllm", "serve"]
    args: CommandWords = []
    agent: Text | None = None
    gateway: GatewaySettings = GatewaySettings()
    concurrency: Integer = Field(default=512, ge=1)
    max_length: Integer | None = Field(default=None, ge=2)
    workers: Integer = Field(default=1, ge=1)
    group_size: Integer = Field(default=8, ge=1, le=MAX_GROUP_SIZE)
    batch_size: Integer = Field(default=64, ge=1)
    max_new_tokens: Integer = Field(default=256, ge=1)
    temperature: Number = Field(default=1.0, gt=0)
    top_p: Number = Field(default=1.0, gt=0, le=1)
    top_k: Integer = Field(default=0, ge=-1)
    min_p: Number = Field(default=0.0, ge=0, le=1)
    repetition_penalty: Number = Field(default=1.0, gt=0)
    stop: Annotated[list[Text], BeforeValidator(_as_list)] = []
    system_prompt: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_template_kwargs(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted({"tokenize", "add_generation_prompt", "continue_final_message"}.intersection(kwargs)):
            raise ValueError(f"{reserved[0]} follows from each prompt, and cannot be set")
        return kwargs

    @model_validator(mode="after")
    def _check_backend(self) -> "RolloutSettings":
        if self.urls and not self.traits.uses_servers:
            raise ValueError(f"`urls` are for `backend: vllm`, and the backend is {self.backend}")
        lowest, highest = self.traits.temperatures
        if not lowest <= self.temperature <= highest:
            raise ValueError(
                f"`temperature` is {self.temperature:g}, and {self.backend} samples only at {lowest:g} to {highest:g}"
            )
        return self

    @property
    def traits(self) -> BackendTraits:
        return BACKENDS[self.backend]


class ServerSettings(Section):
    """The `server` of a reward or an agent: replicas of one model behind an OpenAI-compatible or vLLM API."""

    model: Text
    urls: Urls = []
    replicas: Integer = Field(default=0, ge=0)
    devices: Devices = []
    command: CommandWords = ["vllm", "serve"]
    args: CommandWords = []
    tokenizer: Text | None = None
    router: Literal["naive"] = "naive"
    api_key_env: Text | None = None
    requests_per_minute: Number | None = Field(default=None, gt=0)
    tokens_per_minute: Number | None = Field(default=None, gt=0)
    concurrency: Integer | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _check_location(self) -> "ServerSettings":
        if not self.urls and not self.replicas:
            raise ValueError("expected `urls` of running servers, or a number of `replicas` to launch")
        return self


class RewardSettings(Section):
    """One entry of the section `rewards`: a reward's code, its weight, and how it is run."""

    use: Text
    weight: Number = 1.0
    timeout: Number = Field(default=30.0, gt=0)
    kwargs: dict[str, Any] = {}
    data_sources: Annotated[list[str], BeforeValidator(_as_list)] = []
    scope: Literal["sample", "group"] | None = None
    processes: Integer = Field(default=1, ge=1)
    concurrency: Integer = Field(default=256, ge=1)
    batch_size: Integer = Field(default=128, ge=1)
    memory_mb: Integer | None = Field(default=None, ge=1)
    cache: bool = False
    pool: Name = DEFAULT_POOL
    server: ServerSettings | None = None
    uses_gpu: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_defaults_of_builtin(cls, values: Any) -> Any:
        return {**reward_traits(str(values.get("use"))).defaults, **values} if isinstance(values, dict) else values

    @property
    def runs_a_model(self) -> bool:
        """Whether the reward runs a model in the reward worker itself, on the pool's device."""
        if self.uses_gpu is not None:
            return self.uses_gpu
        return reward_traits(self.use).is_model and self.server is None

    def applies_to(self, data_source: str | None) -> bool:
        """Return whether the reward scores rows from this source. A CSV file's names have lost their outer spaces."""
        sources = self.data_sources
        return not sources or data_source in sources or any(data_source == name.strip() for name in sources)


class AgentSettings(Section):
    """One entry of the section `agents`: an agent loop and its arguments."""

    use: Text
    kwargs: dict[str, Any] = {}
    timeout: Number = Field(default=300.0, gt=0)
    concurrency: Integer | None = Field(default=None, ge=1)
    server: ServerSettings | None = None


_EXPAND_SHORT_FORM = BeforeValidator(lambda value: {"use": value} if isinstance(value, str) else value)


class _CommonPoolSettings(Section):
    """The keys that every pool has. The default pool has them directly under `scoring`."""

    workers: Integer = Field(default=1, ge=1)
    devices: Devices = []
    manager: Text = "weighted"
    manager_kwargs: dict[str, Any] = {}


class PoolSettings(_CommonPoolSettings):
    """One entry of `scoring.pools`: a pool's workers, devices and manager."""

    shadow: bool = False


class ScoringSettings(_CommonPoolSettings):
    """The section `scoring`: the default pool's keys, the other pools, and what applies to all pools."""

    mode: Literal["auto", "stream", "colocate"] = "auto"
    pools: dict[Name, PoolSettings] = {}
    cache_size: Integer = Field(default=100_000, ge=1)


class ServeSettings(Section):
    """The section `serve`: who may call the HTTP API, and with how much at a time."""

    tokens: dict[Name, SecretStr] = {}
    max_samples: Integer = Field(default=MAX_GROUP_SIZE, ge=1)
    patience: Number = Field(default=120.0, gt=0)

    @property
    def team_tokens(self) -> list[tuple[str, str]]:
        """Each token, after its team. A team may have several, with commas between them, while it changes over."""
        texts = ((team, text.get_secret_value()) for team, text in self.tokens.items())
        return [(team, token.strip()) for team, text in texts for token in text.split(",")]

    @model_validator(mode="after")
    def _check_tokens(self) -> "ServeSettings":
        owners: dict[str, str] = {}
        for team, token in self.team_tokens:
            if not re.fullmatch("[!-~]+", token):
                raise ValueError(f"a token of {team} is empty, or has a space or a character outside ASCII")
            if owners.setdefault(token, team) != team:
                raise ValueError(f"the teams {owners[token]} and {team} have the same token. Give each its own")
        return self


class LoraSettings(Section):
    """The section `trainer.lora`: the adapter that is trained in place of the model's own weights."""

    rank: Integer = Field(default=16, ge=1)
    alpha: Number = Field(default=32.0, gt=0)
    modules: Annotated[list[Text], BeforeValidator(_as_list)] = []


class TrainerSettings(Section):
    """The section `trainer`: batches, the algorithm, the optimizer, devices, evaluation and checkpoints."""

    steps: Integer = Field(ge=1)
    groups_per_step: Integer = Field(default=8, ge=1)
    max_staleness: Integer = Field(default=1, ge=0)
    lookahead: Integer | None = Field(default=None, ge=0)
    max_failed: Number = Field(default=0.5, ge=0, le=1)
    max_dropped: Integer = Field(default=0, ge=0)

    advantage: Text = "grpo"
    credit: Literal["sample", "turn"] = "sample"
    discount: Number = Field(default=1.0, ge=0, le=1)
    loss: Text = "clipped"
    loss_kwargs: dict[str, Any] = {}
    average: Literal["tokens", "samples", "constant"] | None = None
    kl: Number = Field(default=0.0, ge=0)
    reference: Text | None = None
    mask_truncated: bool = False

    learning_rate: Number = Field(default=1e-6, ge=0)
    warmup_steps: Integer = Field(default=0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    weight_decay: Number = Field(default=0.0, ge=0)
    max_grad_norm: Number = Field(default=1.0, gt=0)
    minibatches: Integer = Field(default=1, ge=1)
    passes: Integer = Field(default=1, ge=1)

    devices: Devices = []
    parallel: Literal["ddp", "fsdp"] = "ddp"
    lora: LoraSettings | None = None
    gradient_checkpointing: bool = False
    micro_batch_tokens: Integer = Field(default=4096, ge=1)

    eval_every: Integer | None = Field(default=None, ge=1)
    eval_samples: Integer = Field(default=1, ge=1, le=MAX_GROUP_SIZE)
    eval_checkpoints: bool = False
    pass_mark: Number = 1.0
    checkpoint_every: Integer = Field(default=50, ge=1)
    keep_checkpoints: Integer = Field(default=3, ge=1)
    weights_url: SecretStr | None = None
    weights_cache: AbsolutePath | None = None
    archive: bool = True
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = []

    @property
    def steps_ahead(self) -> int:
        """The number of steps by which generation may run ahead of training: `lookahead`, or else `max_staleness`."""
        return self.max_staleness if self.lookahead is None else self.lookahead

    @property
    def takes_prompts_in_order(self) -> bool:
        """Whether a step waits for its own prompts, because `max_staleness` leaves no room to overtake a slow one."""
        return self.steps_ahead == self.max_staleness

    @property
    def turn_discount(self) -> float | None:
        """The discount for credit by turn, or None if all replies of a sample get the same credit."""
        return self.discount if self.credit == "turn" else None

    @field_validator("devices")
    @classmethod
    def _check_devices(cls, devices: list[int | str]) -> list[int | str]:
        if set(devices) != {"cpu"} and ("cpu" in devices or len(set(devices)) < len(devices)):
            raise ValueError("expected a different GPU for each rank, or `cpu` for each")
        return devices

    @model_validator(mode="after")
    def _check_lookahead(self) -> "TrainerSettings":
        if self.steps_ahead > self.max_staleness:
            raise ValueError(
                f"`lookahead` is {self.lookahead}, so samples would be older than `max_staleness`, which is "
                f"{self.max_staleness}. Raise `max_staleness`, such as to {16 * self.steps_ahead}"
            )
        return self

    @field_validator("weights_url")
    @classmethod
    def _check_weights_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not _STORE_URL.match(url.get_secret_value().strip()):
            raise ValueError("expected a URL such as s3://bucket/run, or an absolute path such as file:///mnt/weights")
        return url

    @model_validator(mode="after")
    def _check_reference(self) -> "TrainerSettings":
        if self.reference and not self.kl:
            raise ValueError("`reference` is for the KL term, and `kl` is 0")
        return self


class Settings(BaseSettings):
    """The whole config. Any section may be missing, because a command needs only the sections that it uses."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        case_sensitive=True,
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        env_parse_none_str="null",
    )

    run: str = "default"
    output: AbsolutePath | None = None
    seed: Integer = Field(default=0, ge=0)
    redis: RedisSettings = RedisSettings()
    model: ModelSettings | None = None
    data: DataSettings | None = None
    rollout: RolloutSettings = RolloutSettings()
    agents: dict[str, Annotated[AgentSettings, _EXPAND_SHORT_FORM]] = {}
    rewards: dict[str, Annotated[RewardSettings, _EXPAND_SHORT_FORM]] = {}
    scoring: ScoringSettings = ScoringSettings()
    serve: ServeSettings = ServeSettings()
    trainer: TrainerSettings | None = None

    @field_validator("run")
    @classmethod
    def _check_run_name(cls, run: str) -> str:
        if not run[:1].isalnum() or not all(character.isalnum() or character in "._-" for character in run):
            raise ValueError("a run's name starts with a letter or digit, and has only those and . _ -")
        return run

    @field_validator("rewards")
    @classmethod
    def _check_reward_names(cls, rewards: dict[str, RewardSettings]) -> dict[str, RewardSettings]:
        if taken := sorted(RESERVED_REWARD_NAMES.intersection(rewards)):
            raise ValueError(f"a reward cannot be named {taken[0]!r}, because eval/{taken[0]} is a metric of its own")
        return rewards
