"""Frame differences, the backbones, AdamW, label smoothing, mixup, weight averaging and augmentation."""

import numpy as np
import pytest
import torch
from tiny_models import create_deterministic_network
from torch.nn.functional import cross_entropy

from vidprep.errors import UsageError
from vidprep.loaders import FrameSize, RandomResizedCrop
from vidprep.trainer import Config, create_model
from vidprep.trainer.augmentation import create_augmentation, create_crop
from vidprep.trainer.backbones import BACKBONES
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.models import MODELS, create_model_from_config
from vidprep.trainer.models.differences import FrameDifferences
from vidprep.trainer.step import Stepper
from vidprep.trainer.weight_average import WeightAverage

CPU = DistributedContext(torch.device("cpu"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_a_pair_of_frames_gives_its_scaled_and_limited_colour_difference():
    video = torch.tensor([[0, 0, 0], [0.5, -0.25, 9], [1, 1, 1], [1, 1, 1]]).view(1, 4, 3, 1, 1)
    assert FrameDifferences(2).compute_differences(video).flatten().tolist() == [1, -0.5, 2.5, 0, 0, 0]


def test_a_run_of_four_frames_gives_three_grey_differences_in_either_layout():
    video = torch.tensor([[0, 0, 0], [0, 0, 1.5], [1.5, 0, 0], [-0.5, -0.5, -0.5]]).view(1, 4, 3, 1, 1)
    assert FrameDifferences(4)(None, (video,)).flatten().tolist() == [1, 0, -2]
    differences = FrameDifferences(4, "CTHW")(None, (video.transpose(1, 2),))
    assert differences.shape == (1, 3, 1, 1, 1)
    assert differences.flatten().tolist() == [1, 0, -2]


@pytest.mark.parametrize("model_name", [*MODELS, "tiny_models:tiny"])
def test_a_model_on_differences_sees_motion_and_not_the_scene(model_name):
    config = Config(model=model_name, backbone="resnet18", segments=2, size="16x32", difference_seconds=0.1)
    model = create_model_from_config(config, 2, pretrained=False).eval()
    motion = torch.randn(1, *config.create_input_spec(["a", "b"]).view_shape) / 4
    scene = torch.randn(1, 1, 3, 16, 32)
    with torch.no_grad():
        torch.testing.assert_close(model(motion + scene), model(motion), atol=1e-5, rtol=1e-3)
        assert not torch.allclose(model(scene.expand_as(motion)), model(motion), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("backbone", [name for name in BACKBONES if not name.startswith("resnet")])
def test_each_backbone_sees_the_order_of_frames_only_with_the_shift(backbone):
    video = torch.randn(1, 3, 3, 64, 64)
    for name, sees_order in (("tsn", False), ("ptsm", True)):
        model = create_model(name, 2, backbone=backbone, pretrained=False, dropout=0)
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith("gamma"):  # ConvNeXt's residual branches start near zero.
                torch.nn.init.ones_(parameter)
        with torch.no_grad():
            features = model.extract_features(video[0], 3)
            reversed_features = model.extract_features(video[0].flip(0), 3).flip(0)
            assert model(video).shape == (1, 2)
        relative_change = (features - reversed_features).norm() / features.norm()
        assert (relative_change > 0.01) == sees_order


def test_a_shift_pattern_selects_the_stages_of_a_mobile_backbone():
    shifted_block_counts = []
    for pattern in ("1000", "0100", "0010", "0001"):
        model = create_model("tsm", 2, backbone="mobilenetv2_100", pretrained=False, shift=pattern)
        shifted_block_counts.append(sum(bool(module._forward_pre_hooks) for module in model.modules()))
    assert shifted_block_counts == [1, 2, 5, 2]


def test_each_backbone_has_its_own_normalisation_unless_it_is_set():
    assert Config(backbone="resnet18").create_input_spec([]).mean == (0.485, 0.456, 0.406)
    assert Config(backbone="tf_efficientnetv2_s").create_input_spec([]).mean == (0.5, 0.5, 0.5)
    input_spec = Config(backbone="tf_efficientnetv2_s", mean="0.1,0.2,0.3").create_input_spec([])
    assert (input_spec.mean, input_spec.std) == ((0.1, 0.2, 0.3), (0.5, 0.5, 0.5))


def test_tpenet_refuses_a_backbone_that_is_not_a_resnet():
    with pytest.raises(UsageError, match="only for ResNets"):
        create_model("tpenet", 2, backbone="mobilenetv2_100", pretrained=False)


@pytest.mark.parametrize("text", ["128x224", "128 X 224", "128,224", "[128, 224]", "128\N{MULTIPLICATION SIGN}224"])
def test_a_size_can_be_a_height_and_a_width(text):
    assert Config(size=text).size == (128, 224)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": "1x2x3"}, "as in 128x224"),
        ({"stack_differences": True}, "requires difference_seconds"),
        ({"difference_seconds": 0}, "greater than 0"),
        ({"min_crop_area": 0.5}, "requires crop=random_resized or crop=zoom"),
        ({"augment": "blur"}, "'rotate'"),
        ({"optimizer": "adamw"}, "Did you mean optimiser"),
    ],
)
def test_invalid_settings_are_refused_by_name(settings, message):
    with pytest.raises(UsageError, match=message):
        Config(**settings)


def test_mixup_blends_clips_and_smoothed_labels_with_one_weight():
    model = create_deterministic_network(4, segments=3)
    inputs_and_logits = []
    model.register_forward_hook(lambda _, inputs, logits: inputs_and_logits.extend([inputs[0], logits.detach()]))
    stepper = Stepper(model, Config(mixup=4, label_smoothing=0.2, precision="float32"), CPU)
    labels = torch.arange(4)
    video = labels.float().view(4, 1, 1, 1, 1).expand(4, 3, 3, 8, 8)
    loss = stepper.run_step(video, labels, 0.01)[0]

    blended_video, logits = inputs_and_logits
    weight = 1 - float(blended_video[1].mean())
    assert 0 < weight <= 0.5
    targets = 0.8 * ((1 - weight) * torch.eye(4) + weight * torch.eye(4).roll(1, 0)) + 0.05
    torch.testing.assert_close(loss, cross_entropy(logits, targets, reduction="sum"))


def test_the_weight_average_warms_up_to_its_decay():
    model = torch.nn.BatchNorm1d(1)
    average = WeightAverage(model, decay=0.5)
    model.weight.data.fill_(11)
    model.running_mean.fill_(10)
    average.update_weights(step=0)
    assert [average.model.weight.item(), average.model.running_mean.item()] == pytest.approx([10, 9])
    average.update_weights(step=1000)
    assert average.model.weight.item() == pytest.approx(10.5)


@pytest.mark.parametrize("name", ["colour", "grey", "rotate", "erase"])
def test_an_augmentation_treats_all_frames_of_a_clip_alike(name):
    clip = torch.randint(256, (1, 3, 16, 24), dtype=torch.uint8).repeat(4, 1, 1, 1)
    results = [create_augmentation([name])(clip) for _ in range(20)]
    assert all(result.equal(result[:1].expand_as(clip)) for result in results)
    assert not all(result.equal(clip) for result in results)


def test_the_zoom_crop_keeps_the_aspect_ratio_and_at_least_the_minimum_area():
    crop = create_crop(Config(crop="zoom", min_crop_area=0.25))
    generator = np.random.default_rng(0)
    boxes = [crop(FrameSize(height=90, width=160), generator) for _ in range(200)]
    assert all(box.x + box.width <= 160 and box.y + box.height <= 90 for box in boxes)
    assert all(box.width / box.height == pytest.approx(16 / 9, rel=0.03) for box in boxes)
    assert 80 <= min(box.width for box in boxes) < 85 < 155 < max(box.width for box in boxes)
    assert create_crop(Config(crop="random_resized", min_crop_area=0.25)) == RandomResizedCrop(scale=(0.25, 1))
