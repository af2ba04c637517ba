"""A checkpoint's way through the product's sampler and trainer, in one process."""

import secrets

import numpy as np
import torch

from agent_workers.backends.sampler import Sampler
from agent_workers.generation import GenerationRequest
from infra.messages.tokens import Tokens
from infra.models.loading import load_base
from infra.models.pretrained import Pretrained
from infra.settings.schema import RolloutSettings
from infra.weights.store import open_weight_store
from tests.support.families import plain_log_probs
from tests.support.learning import batch_of, flat, scored, settings_with
from tests.support.models import make_tokenizer
from trainer.engine.model import TrainedModel
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.settings import EngineSettings

PROMPTS = [(1, 9, 7), (1, 9, 8, 12, 20, 21, 22, 6, 11, 13, 2)]


def sampler_model(folder, dtype=torch.float32):
    """As an agent worker loads it."""
    return load_base(Pretrained(str(folder)), dtype)


def sampled(model, prompts=PROMPTS, **settings):
    """Returns a group of two sequences for each prompt. All are sampled in one batch."""
    requests = [GenerationRequest(prompt, seed, 6) for seed, prompt in enumerate(p for p in prompts for _ in range(2))]
    endings = Sampler(model, make_tokenizer(), RolloutSettings(**settings)).generate(requests)
    done = dict(pair for ended in endings for pair in ended)
    sequences = [Tokens.single_turn(r.prompt, done[n].ids, done[n].log_probs) for n, r in enumerate(requests)]
    return [sequences[start : start + 2] for start in range(0, len(sequences), 2)]


def assert_sampled_from(model, groups):
    for sequence in (sequence for group in groups for sequence in group):
        expected = plain_log_probs(model, sequence.ids).numpy()[sequence.mask[1:]]
        np.testing.assert_allclose(sequence.log_probs, expected, atol=1e-4)


def publish(state, output, version):
    """Write a `TrainedModel`'s weights to the output folder's weight store, and return the publication's folder."""
    store, publication_id = open_weight_store(output), f"{version:06d}-{secrets.token_hex(4)}"
    if weights := state.copy_weights():
        with store.writing(publication_id) as folder:
            weights.write(folder)
        store.remove_old(publication_id)
    return max((output / "weights").iterdir(), key=lambda folder: folder.stat().st_mtime_ns)


class Training:
    """A trainer's state. The keywords beyond those named are `trainer` settings."""

    def __init__(self, model, output, rollout=None, checkpoint=None, **changes):
        self._output, self._steps = output, 1 if checkpoint else 0
        self._settings = settings_with(**{"learning_rate": 3e-3, "steps": 9} | changes)
        sampling = RolloutSettings(**rollout or {})
        setup = EngineSettings(
            model=str(model), output=output, rollout=sampling, trainer=self._settings, checkpoint=checkpoint
        )
        self.state = TrainedModel(setup, Ranks())
        self.policy = self.state.learner.policy

    def gap(self, groups, summary=np.max):
        """The greatest distance, or another summary, between the sequences' log-probabilities and the trainer's."""
        gaps = [
            self.policy.evaluate(pack).numpy() - np.concatenate([s.log_probs for s in pack.samples])
            for pack in self.policy.packs(groups)
        ]
        return summary(np.abs(np.concatenate(gaps)))

    def step(self, groups):
        """Each group's second sequence is the better one. Returns the step's metrics."""
        self._steps += 1
        batch = batch_of([[scored(tokens, reward) for reward, tokens in enumerate(group)] for group in groups])
        return self.state.update(self._steps, batch, self._settings, 6).metrics

    def publish(self):
        return publish(self.state, self._output, self._steps)

    def checkpoint(self):
        (folder := self._output / "checkpoint").mkdir(parents=True)
        self.state.begin_checkpoint(folder).result()
        return folder

    def weights(self):
        return flat(self.state.learner.trained.values())
