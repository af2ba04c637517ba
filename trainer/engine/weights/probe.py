"""The trainer's side of the weight probe, which shows whether a vLLM server has really loaded a publication."""

from typing import Any

import torch
from torch import Tensor

from infra.models.loading import best_device, compute_dtype
from infra.settings.schema import RolloutSettings
from infra.weights.probe import Probe, distance
from trainer.batches.samples import TrainingSample
from trainer.engine.forward.pack import evaluate_samples
from trainer.engine.forward.policy import Policy
from trainer.engine.lora import temporary_values
from trainer.engine.settings import EngineSettings

_PASSAGES = (
    "Ann had 3 red boxes and 14 eggs. She gave half away.",
    "Each face of a cube has 4 edges, so how many has the cube?",
    "def area(a, b):\n    return a * b / 2",
    "The ferry left at 6:45 and reached the harbour before dark.",
    "Add 207 and 58, then divide by 5. Answer: 53.",
    "Bees feed on nectar, which they change back at the hive.",
    "Why does ice float? Because it is less dense than water.",
    "Chop a head of cabbage, and fry it for 10 minutes.",
    "SELECT name FROM guests WHERE age > 30;",
    "Dear Hugh, I am afraid that the cheque has not come.",
    "If 9x + 8 = 71, then x is a prime number.",
    "He had faded badly by lap 62, yet he finished ahead.",
)
_PASSAGE_TOKENS = 16
_NOISE_EVERY = 16  # publications, since a model's sensitivity to rounding changes slowly
_ROUNDING = torch.finfo(torch.bfloat16).eps / 2


class Prober:
    """The maker of each publication's probe. All ranks make the same calls."""

    def __init__(self, policy: Policy, tokenizer: Any, settings: EngineSettings) -> None:
        """The policy must still have its untrained weights."""
        texts = _PASSAGES if settings.rollout.traits.uses_servers else ()
        self._policy, self._passages = policy, [tokenizer(text)["input_ids"][:_PASSAGE_TOKENS] for text in texts]
        # Small steps vanish when they are published in bf16. A trainer that computes in fp32 must round too, or a
        # server would seem to have missed them.
        self._rounds = settings.rollout.dtype == "bfloat16" and compute_dtype(best_device()) == torch.float32
        self._history = {0: self._log_probs()}
        self._noise = 0.0

    def measure(self) -> Probe:
        """Returns the probe of the policy's present weights. Call it once for each publication."""
        if not self._passages:
            return Probe()
        log_probs, count, earlier = self._log_probs(), max(self._history) + 1, list(self._history.values())
        if count % _NOISE_EVERY == 1:
            self._noise = distance(log_probs, self._disturbed_log_probs())
        # Older publications are kept ever more sparsely: about one for each doubling of age.
        self._history = {n: kept for n, kept in self._history.items() if not n or count - n < 2 * (n & -n)}
        self._history[count] = log_probs
        return Probe(passages=self._passages, log_probs=log_probs, earlier=earlier, noise=self._noise)

    def _disturbed_log_probs(self) -> list[float]:
        """Returns the log-probabilities with noise of the size of bf16's rounding added to each embedding."""
        generator = torch.Generator().manual_seed(0)

        def disturb(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
            error = torch.randn(embeddings.shape, generator=generator) * _ROUNDING
            return embeddings + embeddings * error.to(embeddings)

        with self._policy.model.get_input_embeddings().register_forward_hook(disturb):
            return self._log_probs()

    def _log_probs(self) -> list[float]:
        samples = [TrainingSample.made_up(ids[:1], ids[1:]) for ids in self._passages]
        packs = self._policy.packs([[sample] for sample in samples])
        rounded = [p for p in self._policy.model.parameters() if p.requires_grad and self._rounds and samples]
        with temporary_values(rounded, [parameter.detach().bfloat16() for parameter in rounded]):
            found = evaluate_samples(lambda pack: self._policy.evaluate(pack, RolloutSettings()), packs)
        return [value for sample in samples for value in found[sample].tolist()]
