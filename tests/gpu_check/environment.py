"""What a case runs on: the generated datasets, the device and the installed backends."""

import torch

from vidprep.loaders import ClipLoader
from vidprep.loaders.selection import is_dali_installed


class CaseNotApplicable(Exception):
    """This machine lacks what the case needs."""


class Environment:
    def __init__(self, data_directory):
        self.data_directory = data_directory
        self.has_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda:0" if self.has_gpu else "cpu")
        self.backends = ["cpu", "dali"] if is_dali_installed() else ["cpu"]
        torch.set_num_threads(2 if self.has_gpu else 1)  # Cases run concurrently.

    def require_gpu(self):
        if not self.has_gpu:
            raise CaseNotApplicable("needs a GPU")

    def require_dali(self):
        if "dali" not in self.backends:
            raise CaseNotApplicable("needs DALI")

    def create_loader(self, dataset, backend, batch_size=4, **options):
        """`dataset` is a name from `data.build_case_datasets`, or a `Dataset`. Batches are uint8 by default."""
        data = self.data_directory / dataset if isinstance(dataset, str) else dataset
        defaults = {"device": self.device, "dtype": torch.uint8, "workers": 4, "segments": 4}
        return ClipLoader(data, "train", batch_size, backend=backend, **defaults | options)


def load_epoch(loader):
    """All clips of one epoch, on the CPU."""
    return torch.cat([batch["video"].cpu() for batch in loader])
