"""The optimisers, with TSM's parameter groups and partial batch norm, the schedules, and the choice of precision."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from vidprep.imports import is_import_path
from vidprep.trainer.config import Config
from vidprep.trainer.models.network import SegmentNetwork

_NORMALIZATION_LAYERS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm)
_BIAS_LR_FACTOR = 2
_NEW_HEAD_LR_FACTOR = 5
_ADAMW_SECOND_MOMENT_DECAY = 0.999


class _GroupPolicy(NamedTuple):
    lr_factor: int
    has_weight_decay: bool


def list_frozen_batch_norms(model: nn.Module, config: Config) -> list[_BatchNorm]:
    """With `partial_bn`, every batch norm but the first keeps its statistics, scale and bias."""
    if not config.partial_bn:
        return []
    batch_norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    return batch_norms[1:]


def create_optimiser(model: nn.Module, config: Config, has_new_head: bool, fused: bool = False) -> Optimizer:
    for batch_norm in list_frozen_batch_norms(model, config):
        batch_norm.requires_grad_(False)
    parameter_groups = [
        {
            "params": parameters,
            "lr_factor": policy.lr_factor,
            "weight_decay": config.weight_decay if policy.has_weight_decay else 0.0,
        }
        for policy, parameters in _group_parameters(model, has_new_head).items()
    ]
    if config.optimiser == "adamw":
        # Its fused kernel exists on every device, so a saved state has one form.
        betas = (config.momentum, _ADAMW_SECOND_MOMENT_DECAY)
        return torch.optim.AdamW(parameter_groups, config.lr, betas, fused=True)
    optimiser = torch.optim.SGD(parameter_groups, config.lr, config.momentum, foreach=not fused, fused=fused)
    if config.momentum:
        # Zeros give the same first step as no buffer. The fused kernel would leave a new buffer
        # uninitialised if a gradient scaler skipped that step.
        for parameter in _list_parameters(optimiser):
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def _group_parameters(model: nn.Module, has_new_head: bool) -> dict[_GroupPolicy, list[nn.Parameter]]:
    """Checkpoints store momentum by parameter index, so the order of groups and parameters must not change."""
    new_head = model.head if isinstance(model, SegmentNetwork) and has_new_head else None
    groups = defaultdict(list)
    seen_parameters = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad or parameter in seen_parameters:
                continue
            seen_parameters.add(parameter)
            is_normalization = isinstance(module, _NORMALIZATION_LAYERS)
            is_bias = name == "bias" and not is_normalization
            lr_factor = _BIAS_LR_FACTOR if is_bias else 1
            if module is new_head:
                lr_factor *= _NEW_HEAD_LR_FACTOR
            groups[_GroupPolicy(lr_factor, has_weight_decay=not (is_normalization or is_bias))].append(parameter)
    return groups


def _list_parameters(optimiser: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def load_optimiser_state(optimiser: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """`load_state_dict` would also restore the choice of kernel, which depends on the device that saved it."""
    parameters = _list_parameters(optimiser)
    for index, saved_state in state_dict["state"].items():
        parameter = parameters[index]
        for name, saved_tensor in saved_state.items():
            if name == "step":
                optimiser.state[parameter][name] = saved_tensor.to(parameter.device)
            elif saved_tensor is not None:  # A fused kernel needs the parameter's memory format.
                optimiser.state[parameter][name] = torch.empty_like(parameter).copy_(saved_tensor)


def compute_learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """A function of `step` alone, so that there is no scheduler state to save."""
    warmup_steps = config.warmup_steps + config.warmup_epochs * steps_per_epoch
    if step < warmup_steps:
        return config.lr * (0.1 + 0.9 * step / warmup_steps)
    if config.schedule == "cosine":
        annealing_steps = config.epochs * steps_per_epoch - warmup_steps
        return config.lr * (1 + math.cos(math.pi * (step - warmup_steps) / annealing_steps)) / 2
    epoch = step // steps_per_epoch
    if config.schedule == "step":
        decay_count = sum(epoch >= milestone for milestone in config.milestones)
    else:
        decay_count = (epoch + 1) // 2  # P-TSM's rate decays after epochs 1, 3, 5 and so on.
    return config.lr * config.gamma**decay_count


def choose_compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    """`auto` gives bfloat16 where the hardware supports it. Elsewhere it is emulated, and slower than float32."""
    if config.precision != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[config.precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def choose_input_dtype(config: Config, device: torch.device) -> torch.dtype:
    """A built-in model gets batches in the dtype that it computes in, which saves a copy.

    bfloat16 would round a frame's pixels by about one level, which is as large as many frame differences.
    """
    if is_import_path(config.model) or config.difference_seconds is not None:
        return torch.float32
    return choose_compute_dtype(config, device)
