"""Gathering the trained weights from the ranks, and writing them in the form that their reader needs."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infra.models.adapters import merge_adapter
from infra.models.loading import load_base
from infra.models.pretrained import Pretrained
from infra.models.support import EXPERTS, publishes_adapter
from infra.weights.probe import Probe
from infra.weights.tensors import load_published, published_dtype, save_adapter, save_weights
from trainer.engine.forward.policy import Policy
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.parallel.sharding import all_gather
from trainer.engine.settings import EngineSettings
from trainer.engine.weights.final import save_model
from trainer.engine.weights.probe import Prober


class WeightsCopy:
    """A copy of the weights on the CPU, which any thread can write while training goes on. Use it once."""

    def __init__(self, writer: "WeightWriter", tensors: dict[str, Tensor], probe: Probe) -> None:
        self._writer, self._tensors, self._probe = writer, tensors, probe

    def write(self, folder: Path) -> None:
        """Write the files of a publication into an empty folder."""
        self._writer.write_tensors(dict(self._tensors), folder)
        self._probe.save(folder)
        self._release()

    def discard(self) -> None:
        """Give the copy up unwritten. The next `copy_weights` makes a new one, even if the weights have not changed."""
        self._writer.weights_changed()
        self._release()

    def _release(self) -> None:
        self._writer.spare_tensors, self._tensors = self._tensors, {}


class WeightWriter:
    """The writer of publications and of the final model. All ranks make the same calls, and only rank 0 writes."""

    def __init__(
        self, policy: Policy, original: Pretrained, tokenizer: Any, settings: EngineSettings, ranks: Ranks
    ) -> None:
        """The policy must still have its untrained weights."""
        self._policy, self._ranks, self._original = policy, ranks, original
        self._for_servers, self._has_adapter = settings.rollout.traits.uses_servers, settings.trainer.lora is not None
        self._as_adapter = publishes_adapter(original, settings.rollout, settings.trainer.lora)
        self._omits_head = original.config.get_text_config().model_type in settings.rollout.traits.models_without_head
        self._dtype = published_dtype(settings.rollout, ranks.device)
        self._prober = Prober(policy, tokenizer, settings)
        self._has_changed = True
        self._base_for_merging: Any = None
        self.spare_tensors: dict[str, Tensor] = {}
        """The memory of a copy that has been written. Filling it again is much faster than filling new memory."""

    def weights_changed(self) -> None:
        self._has_changed = True

    def copy_weights(self) -> WeightsCopy | None:
        """Returns a copy of the weights with their probe, on rank 0, unless they are unchanged since the last copy."""
        if not self._ranks.broadcast(self._has_changed):  # Only rank 0 knows of a copy that was discarded.
            return None
        self._has_changed, probe = False, self._prober.measure()
        spare, self.spare_tensors = self.spare_tensors, {}
        tensors = self._gather(self._dtype, spare, as_checkpoint=self._for_servers)
        if self._ranks.rank > 0:
            return None
        if self._has_adapter and not self._as_adapter and self._base_for_merging is None:
            # Loading changes torch's default type for a while, so it must not run beside an update.
            with tempfile.TemporaryDirectory(prefix="rewardstream-") as folder:
                self._base_for_merging = self._with_adapter(tensors, Path(folder), self._dtype)
        return WeightsCopy(self, tensors, probe)

    def write_tensors(self, tensors: dict[str, Tensor], folder: Path) -> None:
        """A server reads the tensor names of the original checkpoint, which may differ from the parameters' names."""
        model = self._policy.model
        if self._as_adapter:
            save_adapter(tensors, model.peft_config["default"], folder)
        elif self._has_adapter:
            self._write_merged(tensors, folder)
        elif self._for_servers:
            self._save_for_servers(model, tensors, folder)
        else:
            save_weights(tensors, folder)

    def save_final(self, folder: Path) -> None:
        """Write the trained model in fp32. An adapter is merged into it, and is also kept by itself."""
        self.spare_tensors = {}
        model, tensors = self._policy.model, self._gather(torch.float32, None, as_checkpoint=True)
        if self._ranks.rank > 0:
            return
        if self._has_adapter:
            merge_adapter(model := self._with_adapter(tensors, folder, torch.float32))
            tensors = model.state_dict()
        save_model(model, tensors, self._original, folder)

    def _gather(self, dtype: torch.dtype, into: dict[str, Tensor] | None, *, as_checkpoint: bool) -> dict[str, Tensor]:
        """Returns the trained tensors on rank 0's CPU. With `as_checkpoint` and no adapter, it returns all."""
        model = self._policy.model
        if as_checkpoint and not self._has_adapter:
            tensors = model.state_dict(keep_vars=True)
        else:
            tensors = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        return _on_cpu(tensors, dtype, into, keep=self._ranks.rank == 0)

    def _write_merged(self, adapter: dict[str, Tensor], folder: Path) -> None:
        """Write the model with the adapter merged in. Routed experts without an adapter are unchanged, and left out."""
        save_adapter(adapter, self._policy.model.peft_config["default"], folder / "adapter")
        load_published(model := copy.deepcopy(self._base_for_merging), folder / "adapter")
        merge_adapter(model)
        tensors = model.state_dict(keep_vars=True)
        if not any(f".{EXPERTS}." in name for name in adapter):
            tensors = {name: tensor for name, tensor in tensors.items() if f".{EXPERTS}." not in name}
        self._save_for_servers(model, _on_cpu(tensors, self._dtype, None, keep=True), folder)

    def _save_for_servers(self, model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
        omitted = (model.all_tied_weights_keys or {}) if self._omits_head else {}
        model.save_pretrained(folder, state_dict={name: each for name, each in tensors.items() if name not in omitted})

    def _with_adapter(self, adapter: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> Any:
        """Save the adapter within the folder, and return a new copy of the base model with that adapter on it."""
        save_adapter(adapter, self._policy.model.peft_config["default"], folder / "adapter")
        load_published(model := load_base(self._original, dtype), folder / "adapter")
        return model


def _on_cpu(
    tensors: dict[str, Tensor], dtype: torch.dtype, into: dict[str, Tensor] | None, *, keep: bool
) -> dict[str, Tensor]:
    """Gather each tensor from all ranks. A tied matrix gets a copy: some releases of vLLM untie it as they reload.

    With `into`, every tensor is copied, into the tensor of the same name there if there is one. Otherwise the result
    may share memory with the model.
    """
    kept, seen = {}, set()
    for name, tensor in tensors.items():
        wanted = dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype
        # A cast comes before a transfer, which it halves. A copy within the CPU's memory casts as it goes.
        is_local = tensor.is_cpu and not hasattr(tensor, "full_tensor")
        gathered = tensor.detach() if is_local else all_gather(tensor.detach().to(wanted))
        if keep and into and name in into:
            kept[name] = into[name].copy_(gathered)
        elif keep:
            kept[name] = gathered.to("cpu", wanted, copy=into is not None or id(tensor) in seen).contiguous()
        seen.add(id(tensor))
    return kept
