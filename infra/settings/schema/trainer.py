"""The section `trainer`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from infra.messages.types import MAX_GROUP_SIZE
from infra.settings.schema.values import AbsolutePath, Devices, Integer, Number, Section, Text, as_list

_STORE_URL = re.compile(r"(file://)?/|(?!file:)[a-z][a-z0-9+.-]*://[^/?]", re.IGNORECASE)


class LoraSettings(Section):
    """The section `trainer.lora`: the adapter that is trained in place of the model's own weights."""

    rank: Integer = Field(default=16, ge=1)
    alpha: Number = Field(default=32.0, gt=0)
    modules: Annotated[list[Text], BeforeValidator(as_list)] = []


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
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = []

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
