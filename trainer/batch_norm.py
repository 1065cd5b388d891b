"""Batch norm over the clips of all ranks, so that its statistics do not depend on the number of ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def convert_to_sync_batch_norm(model: nn.Module) -> nn.Module:
    """For CUDA. Parameter and buffer names stay the same."""
    # torch's own conversion drops the activation from timm's fused BatchNormAct2d layers.
    from timm.layers.norm_act import convert_sync_batchnorm

    convert: Callable[[nn.Module], nn.Module] = convert_sync_batchnorm
    return convert(model)


class CpuSyncBatchNorm(TorchFunctionMode):
    """A context in which batch norm reduces over all ranks. torch's SyncBatchNorm refuses CPU tensors."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.batch_norm and kwargs["training"]:
            parameters = [kwargs[name] for name in ("weight", "bias", "momentum", "eps")]
            return _normalize_over_ranks(*args, *parameters)
        return function(*args, **kwargs)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / dist.get_world_size()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _MeanOverRanks.forward(context, gradient)


def _normalize_over_ranks(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    epsilon: float,
) -> Tensor:
    """`inputs` is [N, C, ...], with the same shape on every rank."""
    reduced_axes = [0, *range(2, inputs.ndim)]
    channel_shape = [-1] + [1] * (inputs.ndim - 2)
    mean = _MeanOverRanks.apply(inputs.float().mean(reduced_axes))
    centered = inputs - mean.view(channel_shape)
    variance = _MeanOverRanks.apply(centered.square().mean(reduced_axes))
    if running_mean is not None and running_variance is not None:
        value_count = inputs.numel() // inputs.shape[1] * dist.get_world_size()
        running_mean.lerp_(mean.detach(), momentum)
        running_variance.lerp_(variance.detach() * value_count / (value_count - 1), momentum)
    result: Tensor = centered * torch.rsqrt(variance + epsilon).view(channel_shape)
    if weight is not None:
        result = result * weight.view(channel_shape)
    if bias is not None:
        result = result + bias.view(channel_shape)
    return result.to(inputs.dtype)
