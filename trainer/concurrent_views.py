"""Score a batch's views at the same time on a CPU, each with its own share of the threads."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

# Each view in progress holds its own feature maps.
_MAX_CONCURRENT_VIEWS = 8


class ConcurrentViews(nn.Module):
    """Runs a `network` that is thread-safe, without gradients.

    The threads of one forward pass wait for each other after every layer. All of them therefore stall whenever a
    decoding thread takes a core from one. Separate passes do not.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.views_per_pass = min(torch.get_num_threads(), _MAX_CONCURRENT_VIEWS)

    def forward(self, views: Tensor) -> Tensor:
        thread_count = torch.get_num_threads()
        if len(views) == 1:
            return self._compute_logits(views)
        threads_per_view = max(1, thread_count // len(views))
        try:
            with ThreadPoolExecutor(len(views), "vidprep-score", torch.set_num_threads, (threads_per_view,)) as pool:
                return torch.cat(list(pool.map(self._compute_logits, views.split(1))))
        finally:
            torch.set_num_threads(thread_count)  # The workers' calls also set the default for later threads.

    def _compute_logits(self, view: Tensor) -> Tensor:
        with torch.no_grad():
            logits: Tensor = self.network(view)
        return logits
