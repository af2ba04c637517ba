"""The generation backends that `rollout.backend` can name, and what the other roles need to know about each.

To add a backend, implement `agent_workers.generation.Backend` in a new file of `agent_workers/backends/`, and list it
here. No other code compares the backend's name.
"""

import math
from dataclasses import dataclass
from typing import Literal

BackendName = Literal["transformers", "vllm"]


@dataclass(frozen=True, kw_only=True)
class BackendTraits:
    """The facts about a generation backend that settings, the launcher and the trainer depend on."""

    implementation: str
    """The backend's class, as `module:name`. Only agent workers import it."""
    uses_servers: bool
    """Whether the model runs in inference servers instead of the agent worker's own process.

    `run` launches such servers unless `rollout.urls` lists some. The trainer publishes weights for them under the
    tensor names of the original checkpoint, with a probe that shows whether they were loaded.
    """
    temperatures: tuple[float, float] = (0, math.inf)
    """The lowest and the highest temperature at which the backend samples."""
    unsupported_models: frozenset[str] = frozenset()
    """The values of `model_type` that the backend cannot sample from."""
    models_without_lora: frozenset[str] = frozenset()
    """The values of `model_type` for which the backend needs an adapter merged into the weights."""
    models_without_head: frozenset[str] = frozenset()
    """The values of `model_type` for which the backend has no output layer, and so refuses weights for one.

    Such a model computes its logits with the embedding matrix. If it has a tower, the text model's type counts.
    """


BACKENDS: dict[BackendName, BackendTraits] = {
    "transformers": BackendTraits(
        implementation="agent_workers.backends.local:LocalBackend",
        uses_servers=False,
        # These models have no cache whose rows can be copied and dropped, or ignore padding once they have a cache.
        unsupported_models=frozenset({"falcon_mamba", "mamba", "openai-gpt", "recurrent_gemma", "rwkv", "xlstm"}),
    ),
    "vllm": BackendTraits(
        implementation="agent_workers.backends.vllm:VllmBackend",
        uses_servers=True,
        temperatures=(0.01, 2),  # vLLM silently raises a lower temperature, and refuses a higher one.
        models_without_lora=frozenset({"falcon_mamba", "gpt2", "mamba", "mamba2", "zamba2"}),
        models_without_head=frozenset({"gemma2", "gemma3n_text"}),
    ),
}
