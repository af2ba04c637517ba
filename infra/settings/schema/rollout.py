"""The sections that say how samples are generated: `model`, `rollout` and `agents`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from infra.messages.types import MAX_GROUP_SIZE
from infra.settings.attention import AttentionName
from infra.settings.backends import BACKENDS, BackendName, BackendTraits
from infra.settings.schema.servers import ServerSettings
from infra.settings.schema.values import CommandWords, Devices, Integer, Number, Section, Text, Urls, as_list


class ModelSettings(Section):
    """The section `model`: the model that training starts from."""

    name: Text
    attention: AttentionName = "auto"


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
    stop: Annotated[list[Text], BeforeValidator(as_list)] = []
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


class AgentSettings(Section):
    """One entry of the section `agents`: an agent loop and its arguments."""

    use: Text
    kwargs: dict[str, Any] = {}
    timeout: Number = Field(default=300.0, gt=0)
    concurrency: Integer | None = Field(default=None, ge=1)
    server: ServerSettings | None = None
