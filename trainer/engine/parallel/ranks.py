"""Communication between the trainer's ranks, and spreading a model over them with DDP or FSDP2."""

import os
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn

from infra.models.loading import best_device, compute_dtype
from trainer.engine.parallel.environment import STORE_VARIABLE


class Ranks:
    """This process's connection to the other ranks. All ranks must call the same methods in the same order."""

    def __init__(self) -> None:
        """Waits for the other ranks, if WORLD_SIZE says that there are any."""
        self.rank, self.count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = best_device()
        if self.count == 1:
            return
        on_cpu = self.device.type == "cpu"
        if not on_cpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        distributed.init_process_group(
            "gloo" if on_cpu else "nccl",
            init_method=os.environ.get(STORE_VARIABLE),
            rank=self.rank,
            world_size=self.count,
            timeout=timedelta(hours=2),
        )
        # Between steps the other ranks wait for rank 0, which may be waiting out an outage of any length.
        self._cpu_group = distributed.new_group(backend="gloo", timeout=timedelta(days=365))

    def broadcast(self, value: Any = None) -> Any:
        """Returns the value that rank 0 has passed."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, 0, self._cpu_group)
        return box[0]

    def barrier(self) -> None:
        if self.count > 1:
            distributed.barrier(self._cpu_group)

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        return self._all_reduce(values, distributed.ReduceOp.SUM)

    def all_reduce_max(self, value: float) -> float:
        return self._all_reduce([value], distributed.ReduceOp.MAX)[0]

    def shard(self, module: nn.Module, layers: Sequence[nn.Module]) -> None:
        """Apply FSDP2 in place. Each layer is gathered by itself, and the remaining weights are gathered together."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import DTensor

        mesh = init_device_mesh(self.device.type, (self.count,))
        precision = MixedPrecisionPolicy(param_dtype=compute_dtype(self.device), reduce_dtype=torch.float32)
        for layer in reversed(layers):  # A layer within another layer must be sharded first.
            unsharded = [parameter for parameter in layer.parameters() if not isinstance(parameter, DTensor)]
            fully_shard(layer, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            for parameter in unsharded:  # FSDP has copied its shard. Garbage may still refer to the old parameter.
                parameter.data = parameter.new_empty(0)
        fully_shard(module, mesh=mesh, mp_policy=precision)

    def replicate(self, module: nn.Module, *, has_unused_parameters: bool) -> nn.Module:
        """Returns the module wrapped in DDP. The wrapper must be made again after the weights change their device."""
        if self.count == 1:
            return module
        # New releases of torch deprecate `broadcast_buffers`, and the oldest that we support lack its successor.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return nn.parallel.DistributedDataParallel(
                module,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=has_unused_parameters,
            )

    def _all_reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            distributed.all_reduce(tensor, operation, self._cpu_group)
        return tensor.tolist()
