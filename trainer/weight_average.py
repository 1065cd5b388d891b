"""An exponential moving average of a model's weights, which varies less from step to step than the weights do."""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

# At step s, the decay is at most (1 + s) / (_WARMUP_STEPS + s), so that a short run forgets its initial weights.
_WARMUP_STEPS = 10


class WeightAverage:
    """`model` is a copy of the trained model that holds the average, batch norm's statistics included."""

    def __init__(self, trained_model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(trained_model).requires_grad_(False)
        self._trained_model = trained_model
        self._decay = decay

    def update_weights(self, step: int) -> None:
        """Call it after each optimiser step. `step` counts from 0."""
        decay = min(self._decay, (1 + step) / (_WARMUP_STEPS + step))
        get_ema_multi_avg_fn(decay)(_list_float_tensors(self.model), _list_float_tensors(self._trained_model), step)


def _list_float_tensors(model: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
