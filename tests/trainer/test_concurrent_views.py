import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vidprep.trainer import create_model
from vidprep.trainer.concurrent_views import ConcurrentViews


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_large_100"])
def test_concurrent_views_get_the_logits_of_separate_passes(four_threads, backbone):
    torch.manual_seed(0)
    network = create_model("tsm", 3, backbone=backbone, pretrained=False)
    views = torch.randn(4, 4, 3, 32, 32) * torch.arange(1, 5).view(4, 1, 1, 1, 1)
    torch.optim.swa_utils.update_bn([views], network)  # With initial statistics, all views get the same logits.
    with torch.no_grad():
        expected = torch.cat([network.eval()(view) for view in views.split(1)])
    assert torch.pdist(expected).min() > 1e-4
    torch.testing.assert_close(ConcurrentViews(network)(views), expected, rtol=0, atol=1e-5)


def test_views_run_at_once_and_share_the_threads(four_threads):
    barrier = threading.Barrier(2, timeout=10)

    def report_thread_count(view):
        barrier.wait()
        return torch.tensor([torch.get_num_threads()])

    assert ConcurrentViews(report_thread_count)(torch.zeros(2, 1)).tolist() == [2, 2]
    with ThreadPoolExecutor() as pool:
        assert (torch.get_num_threads(), pool.submit(torch.get_num_threads).result()) == (4, 4)
