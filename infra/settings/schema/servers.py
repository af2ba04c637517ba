"""The `server` that a reward or an agent may have."""

from typing import Literal

from pydantic import Field, model_validator

from infra.settings.schema.values import CommandWords, Devices, Integer, Number, Section, Text, Urls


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
