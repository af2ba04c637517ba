"""Writing weights for the samplers, with a probe to check a server against."""

import secrets
from pathlib import Path
from typing import Any

import torch

from infra.models.loading import compute_dtype
from infra.models.publication import Probe, remove_unless_in_use
from infra.models.weights import save_adapter, save_for_vllm, save_weights
from infra.output import OutputFolder, atomically
from infra.settings.config import Config

_PROBE_TEXT = "Ann had 3 red boxes and 14 eggs. She gave half away, so what is left?\nAnswer: 7 eggs, and the boxes."


class Publisher:
    def __init__(self, model: Any, tokenizer: Any, config: Config) -> None:
        """`model` still has its untrained weights."""
        self._model, self._folder = model, OutputFolder(config.output).weights
        self._dtype, self._for_vllm = compute_dtype(model.device), config.rollout.backend == "vllm"
        self._is_adapter = config.trainer.lora is not None
        self._probe = Probe(ids=tokenizer(_PROBE_TEXT)["input_ids"][:64] if self._for_vllm else [])
        self._untrained = self._probe.log_probs = self._log_probs()
        self._token: str | None = None

    def weights_changed(self) -> None:
        self._token = None

    def write(self, version: int) -> str:
        """Write the weights, unless they are there already, and return their token."""
        if self._token is None:
            self._token, earlier = f"{version:06d}-{secrets.token_hex(4)}", [self._untrained, self._probe.log_probs]
            self._probe = Probe(ids=self._probe.ids, log_probs=self._log_probs(), earlier=earlier)
            # They need not survive a crash of the machine, since a trainer publishes anew when it starts.
            with atomically(self._folder / self._token, durable=False) as folder:
                self._save(folder)
        return self._token

    def remove_old(self) -> None:
        """Keep the newest two, and any that a server is loading. A sampler that comes too late takes the newest."""
        for folder in sorted(self._folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)[:-2]:
            if folder.name != self._token:
                remove_unless_in_use(folder)

    def _save(self, folder: Path) -> None:
        save = save_adapter if self._is_adapter else save_for_vllm if self._for_vllm else save_weights
        save(self._model, folder, self._dtype)
        self._probe.save(folder)

    @torch.no_grad()
    def _log_probs(self) -> list[float]:
        if not self._probe.ids:
            return []
        ids = torch.tensor([self._probe.ids], device=self._model.device)
        with torch.autocast(ids.device.type, self._dtype, enabled=self._dtype != torch.float32):
            logits = self._model(input_ids=ids, use_cache=False).logits[0, :-1]
        log_probs: list[float] = logits.float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
        return log_probs
