"""An option or a use of a loader is either honoured or refused by name."""

import pytest
import torch

from vidprep import UsageError
from vidprep.loaders import ClipLoader, as_webdataset


def test_the_seed_decides_each_pass_of_a_webdataset_pipeline(dataset_directory):
    def load_two_passes(seed):
        pipeline = as_webdataset(dataset_directory, "train", size=16, seed=seed)
        return [[(sample["id"], float(sample["video"].sum())) for sample in pipeline] for _ in range(2)]

    first_pass, second_pass = load_two_passes(7)
    assert load_two_passes(7) == [first_pass, second_pass]
    assert sorted(first_pass) != sorted(second_pass)
    assert load_two_passes(8)[0] != first_pass


class WrappedLoader(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_a_clip_loader_refuses_to_run_in_a_data_loaders_worker(dataset_directory):
    wrapped = WrappedLoader(ClipLoader(dataset_directory, "train", 2, size=16, backend="cpu"))
    assert len(list(torch.utils.data.DataLoader(wrapped, batch_size=None))) == 4
    with pytest.raises(UsageError, match="DataLoader's worker"):
        list(torch.utils.data.DataLoader(wrapped, batch_size=None, num_workers=1, multiprocessing_context="fork"))
