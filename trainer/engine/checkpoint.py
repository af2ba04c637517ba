"""Saving and loading a checkpoint's tensors. They are stored unsharded, so any number of ranks can load them."""

from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import distributed

from infra.errors import InputError
from infra.models.parts import text_only_name
from infra.models.stored import tensors_in
from infra.output import sync_all
from infra.tasks import BACKGROUND_THREADS
from trainer.engine.learner import Learner
from trainer.engine.parallel.balance import ranks_by_size
from trainer.engine.parallel.ranks import Ranks
from trainer.engine.parallel.sharding import all_gather, shard_like


class CheckpointWriter:
    """One rank's writer of the trained weights and the optimizer's state. All ranks make the same calls."""

    def __init__(self, learner: Learner, ranks: Ranks) -> None:
        self._learner, self._ranks = learner, ranks
        # The background threads have a process group of their own, since the ranks train on the others meanwhile.
        self._group = distributed.new_group(backend="gloo", timeout=timedelta(days=1)) if ranks.count > 1 else None

    def begin(self, folder: Path, *, copy: bool) -> Future[None]:
        """Bring this rank's share of the tensors to the CPU, and write them in the background.

        Without `copy`, tensors on the CPU are written directly, so they must not change until the future is done.
        The future is done when every rank has written its files, and has the error of any rank.
        """
        learner, ranks = self._learner, self._ranks
        weights, moments = dict[str, torch.Tensor](), dict[str, torch.Tensor]()
        writers = ranks_by_size([parameter.numel() for parameter in learner.trained.values()], ranks.count)
        for writer, (name, parameter) in zip(writers, learner.trained.items(), strict=True):
            for kind, tensor in {"": parameter, **learner.optimizer.state.get(parameter, {})}.items():
                gathered = all_gather(tensor.detach())
                if writer == ranks.rank:
                    on_cpu = gathered.to("cpu", copy=copy).contiguous()
                    (moments if kind else weights)[f"{name}/{kind}" if kind else name] = on_cpu
        if ranks.rank == 0 and hasattr(model := learner.policy.model, "peft_config"):
            model.peft_config["default"].save_pretrained(folder)
        return BACKGROUND_THREADS.submit(self._write, weights, moments, folder)

    def _write(self, weights: dict[str, torch.Tensor], moments: dict[str, torch.Tensor], folder: Path) -> None:
        problem = None
        try:
            for name, tensors in (("model", weights), ("optimizer", moments)):
                save_file(tensors, path := folder / f"{name}-{self._ranks.rank}.safetensors", metadata={"format": "pt"})
                tensors.clear()
                sync_all(path)  # Rank 0 cannot do this for a rank on another machine.
        except Exception as error:
            problem = f"rank {self._ranks.rank} cannot write a checkpoint to {folder.parent}: {error}"
        problems = [problem] * self._ranks.count
        if self._group:
            distributed.all_gather_object(problems, problem, self._group)
        if first := next(filter(None, problems), None):
            raise OSError(first)


@torch.no_grad()
def load_tensors(learner: Learner, folder: Path) -> None:
    """Load the trained weights and the optimizer's state. Raises InputError if the checkpoint is damaged.

    Release 0.1 trained some models with their vision tower and others without. So tensors are matched by their name in
    the text model, and a tower's are skipped.
    """
    parameters = {text_only_name(name): parameter for name, parameter in learner.policy.model.named_parameters()}
    missing = set(map(text_only_name, learner.trained))
    try:
        for path in folder.glob("*.safetensors"):
            for key, stored in tensors_in(path).items():
                name, _, kind = text_only_name(key).partition("/")
                if not (parameter := parameters[name]).requires_grad:
                    continue
                value = stored[...]
                if not kind:
                    parameter.copy_(shard_like(parameter, value))
                    missing.remove(name)
                else:
                    placed = shard_like(parameter, value) if value.dim() else value.to(parameter.device, copy=True)
                    learner.optimizer.state[parameter][kind] = placed
        if missing:
            raise KeyError(min(missing))
    except (KeyError, SafetensorError) as error:
        raise InputError(
            f"cannot resume from {folder}, which is damaged ({error!r}). Restore it, or use --fresh"
        ) from error
