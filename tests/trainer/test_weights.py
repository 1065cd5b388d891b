"""Starting from checkpoints: vidprep's, TSM's and MMAction2's."""

import os
import re
from pathlib import Path

import pytest
import torch
from helpers import run_cli
from http_server import serve_directory
from peers import mmaction_model

from vidprep.errors import CorruptDataError, NetworkError, UsageError
from vidprep.trainer import Checkpoint, create_model, load_checkpoint
from vidprep.trainer.config import Config
from vidprep.trainer.initial_weights import create_initial_model
from vidprep.trainer.weight_files import read_weight_file

CLASSES = ["c", "a", "b"]


def initialize_from(init, classes=CLASSES, **settings):
    return create_initial_model(
        Config(**{"model": "tsm", "backbone": "resnet18", "init": str(init)} | settings), classes
    )


@pytest.fixture(scope="module")
def tsm_model():
    return create_model("tsm", 3, pretrained=False, backbone="resnet18").eval()


def convert_to_tsm_keys(model):
    def rename_key(key):
        key = re.sub(r"(layer\d\.\d+\.conv1)\.", r"\1.net.", key)
        return "module." + key.replace("backbone.", "base_model.").replace("head.", "new_fc.")

    return {rename_key(key): tensor for key, tensor in model.state_dict().items() if "num_batches" not in key}


def test_logits_match_mmaction2s_on_a_file_that_it_wrote():
    pytest.importorskip("mmaction")
    from mmengine.logging import MessageHub
    from mmengine.runner import save_checkpoint

    peer_model = mmaction_model.create_recognizer(3, segments=4)
    video = torch.randn(2, 4, 3, 64, 64)
    for key, parameter in peer_model.named_parameters():
        if ".bn." in key or "fc_cls" in key:
            torch.nn.init.uniform_(parameter, -0.5, 0.5)
    mmaction_model.compute_logits(peer_model, video)  # This updates the running statistics.
    log = MessageHub.get_instance("test")
    log.update_scalar("train/loss", 0.5)
    save_checkpoint(
        {"meta": {"epoch": 1}, "state_dict": peer_model.state_dict(), "message_hub": log.state_dict()}, "mm.pth"
    )
    initial = initialize_from("mm.pth", backbone="resnet50", init_classes="listed")
    assert initial.log_message.endswith("Newly initialised: nothing.")
    torch.testing.assert_close(
        initial.model.eval()(video), mmaction_model.compute_logits(peer_model.eval(), video), atol=1e-4, rtol=1e-4
    )


def test_tsms_layout_loads_and_its_head_only_with_its_class_order(tsm_model):
    torch.save(
        {"epoch": 5, "state_dict": convert_to_tsm_keys(tsm_model)}, "tsm.pth", _use_new_zipfile_serialization=False
    )
    video = torch.randn(1, 4, 3, 32, 32)
    torch.testing.assert_close(
        initialize_from("tsm.pth", init_classes="sorted").model.eval()(video), tsm_model(video)[:, [2, 0, 1]]
    )
    Path("names.txt").write_bytes(b"\xef\xbb\xbfb\r\nc\r\n\r\nother\r\n")
    torch.testing.assert_close(
        initialize_from("tsm.pth", ["c", "b"], init_classes="names.txt").model.eval()(video),
        tsm_model(video)[:, [1, 0]],
    )
    tpenet = initialize_from("tsm.pth", model="tpenet")
    assert tpenet.has_new_head
    assert tpenet.log_message.endswith("Newly initialised: head.weight, head.bias, TPENet's modules.")
    assert tpenet.model.backbone.layer4[1].conv2.weight.equal(tsm_model.backbone.layer4[1].conv2.weight)


def test_a_checkpoint_with_missing_unexpected_or_mismatched_tensors_is_rejected(tsm_model):
    weights = convert_to_tsm_keys(tsm_model)

    def omit_keys(substring):
        return {key: tensor for key, tensor in weights.items() if substring not in key}

    for broken, settings, message in [
        (omit_keys("layer2.0.bn1.bias"), {}, "lacks backbone.layer2.0.bn1.bias"),
        ({f"net_{key}": tensor for key, tensor in weights.items()}, {}, "unexpected keys net_module"),
        (omit_keys("new_fc"), {"init_classes": "sorted"}, "lacks head.weight"),
        (weights, {"backbone": "resnet50"}, "another shape for"),
    ]:
        torch.save(broken, "broken.pth")
        with pytest.raises(UsageError, match=message):
            initialize_from("broken.pth", **settings)
    headless = {key: tensor for key, tensor in tsm_model.state_dict().items() if "head" not in key}
    Checkpoint(Config(model="tsm", backbone="resnet18"), CLASSES, {}, [], 1, headless).save(Path("headless.pt"))
    with pytest.raises(UsageError, match=r"lacks head\.weight, head\.bias"):
        load_checkpoint("headless.pt").model()
    assert initialize_from("headless.pt", ["x", "y"]).has_new_head


def test_the_head_of_a_vidprep_checkpoint_is_kept_by_class_name(tsm_model):
    Checkpoint(Config(), CLASSES, {}, [["hockey", "fi1_xvid", "00"]], 1, tsm_model.state_dict()).save(Path("source.pt"))
    initial = initialize_from("source.pt", ["a", "c"])
    assert initial.model.head.weight.equal(tsm_model.head.weight[[1, 0]])
    assert (initial.has_new_head, initial.trained_on) == (False, [["hockey", "fi1_xvid", "00"]])


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_a_file_never_runs_code(is_zip_format):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, ("created-by-pickle",)

    torch.save(
        {"state_dict": {}, "extra": MaliciousPayload()}, "malicious.pth", _use_new_zipfile_serialization=is_zip_format
    )
    with pytest.raises(UsageError, match="would run code"):
        initialize_from("malicious.pth")
    assert not Path("created-by-pickle").exists()


def test_the_format_before_torch_1_6_gives_the_saved_tensors_and_is_rejected_if_truncated():
    base = torch.randn(4, 6)
    tensors = {
        "transposed": base.T,
        "shared storage": base[1:, 2:],
        "parameter": torch.nn.Parameter(torch.randn(3, dtype=torch.float16)),
        "scalar": torch.tensor(7),
    }
    torch.save({"epoch": 5, "state_dict": tensors}, "old.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_weight_file(Path("old.pth")), {"epoch": 5, "state_dict": tensors}, atol=0, rtol=0)
    Path("old.pth").write_bytes(Path("old.pth").read_bytes()[:-1])
    with pytest.raises(CorruptDataError, match="truncated"):
        read_weight_file(Path("old.pth"))


def test_a_checkpoint_cannot_choose_the_code_that_is_imported(trained_run_directory, colour_dataset_directory):
    assert "name it yourself with --model" in run_cli(
        "eval", trained_run_directory, "--data", colour_dataset_directory, expected_status=1
    )


def test_a_flipped_bit_or_truncation_is_detected(trained_run_directory):
    content = (trained_run_directory / "best.pt").read_bytes()
    weights = load_checkpoint(trained_run_directory).state_dict["frames.3.weight"].numpy().tobytes()
    offset = content.index(weights) + 10
    for damaged in (content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :], content[:offset], b""):
        Path("damaged.pt").write_bytes(damaged)
        with pytest.raises(CorruptDataError, match="is damaged"):
            load_checkpoint("damaged.pt")


def test_weights_at_a_url_are_downloaded_once_and_failed_downloads_are_not_cached(tsm_model, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "hub")
    torch.save(convert_to_tsm_keys(tsm_model), "tsm.pth")
    Path("page.pth").write_text("<html>Moved</html>")
    with serve_directory(".") as server:
        for _ in range(2):
            assert "secret" not in initialize_from(f"{server.url}/tsm.pth?key=secret").log_message
        assert len(server.requests) == 1
        for name in ("absent.pth", "page.pth"):
            with pytest.raises(NetworkError, match=f"Cannot download the weights at {server.url}/{name}"):
                initialize_from(f"{server.url}/{name}")
    assert len(list(Path("hub").rglob("*.pth"))) == 1


def test_the_preprocessor_tensors_of_older_mmengine_checkpoints_are_ignored(tsm_model):
    tensors = tsm_model.state_dict() | {"data_preprocessor.mean": torch.zeros(3, 1, 1)}
    torch.save({"state_dict": tensors}, "older.pth")
    assert initialize_from("older.pth").model.backbone.conv1.weight.equal(tsm_model.backbone.conv1.weight)
