"""Converting between full tensors and the shards that FSDP2 keeps. Tensors that are not sharded pass through."""

from torch import Tensor

from infra.models.partial import Shard


def all_gather(tensor: Tensor) -> Tensor:
    """Returns the full tensor. If it is sharded, all ranks must call this."""
    full: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full


def shard_like(parameter: Tensor, full: Tensor) -> Tensor:
    """Returns a copy of a full tensor that has the parameter's device and sharding. Only this rank's rows are read."""
    if not hasattr(parameter, "device_mesh"):
        return full.to(parameter.device, copy=True)
    from torch.distributed.tensor import DTensor

    mesh = parameter.device_mesh
    own = full[Shard(mesh.get_local_rank(), mesh.size()).rows(len(full))].to(parameter.device, copy=True)
    return DTensor.from_local(own, mesh, parameter.placements, shape=full.shape, stride=full.stride())  # type: ignore[attr-defined]
