"""The models, against direct implementations of their equations."""

import itertools

import pytest
import timm
import torch
from torch import nn

from vidprep.errors import UsageError
from vidprep.trainer import MODELS, create_model
from vidprep.trainer.config import Config
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.models.shift import shift_channels
from vidprep.trainer.models.tpenet import PyramidExcitation
from vidprep.trainer.step import Stepper
from vidprep.trainer.train import count_multiply_adds


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_random_model(name, **options):
    """A ResNet-18 with no parameter initialised to zero."""
    model = create_model(name, 3, pretrained=False, backbone="resnet18", **options).eval()
    for key, parameter in model.named_parameters():
        if "temporal" in key or "head" in key:
            nn.init.normal_(parameter, std=0.1)
    return model


def assert_values_and_gradients_close(actual, expected, inputs):
    weights = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )


def get_padded_frame(features, time):
    return features[time] if 0 <= time < len(features) else torch.zeros_like(features[0])


def shift_by_one_frame(clip):
    group_size = clip.shape[1] // 8
    frames = []
    for time, frame in enumerate(clip):
        from_later = get_padded_frame(clip, time + 1)[:group_size]
        from_earlier = get_padded_frame(clip, time - 1)[group_size : 2 * group_size]
        frames.append(torch.cat([from_later, from_earlier, frame[2 * group_size :]]))
    return torch.stack(frames)


@pytest.mark.parametrize(("segments", "distance"), list(itertools.product([1, 2, 5], [1, 2, 3])))
def test_a_shift_equals_repeated_shifts_by_one_frame(segments, distance):
    features = torch.randn(2 * segments, 20, 2, 3, dtype=torch.float64, requires_grad=True)
    clips = features.split(segments)
    for _ in range(distance):
        clips = list(map(shift_by_one_frame, clips))
    assert_values_and_gradients_close(shift_channels(features, segments, distance), torch.cat(clips), [features])


def convolve_over_time(signal, taps):
    def compute_frame(time):
        first_time = time - len(taps) // 2
        return sum(tap * get_padded_frame(signal, first_time + index) for index, tap in enumerate(taps))

    return torch.stack([compute_frame(time) for time in range(len(signal))])


def compute_reference_gate(module, excitation, pyramid_features):
    if excitation == "ste":
        return convolve_over_time(pyramid_features.mean(1), module.ste)[:, None]
    channel_means = pyramid_features.mean((2, 3))
    if excitation == "cte":
        gate = convolve_over_time(channel_means, module.cte)
    else:
        squeezed = channel_means @ module.squeeze.weight.T
        hidden = convolve_over_time(squeezed, module.ce) if excitation == "ce" else squeezed.relu()
        gate = hidden @ module.expand.weight.T
    return gate[:, :, None, None]


def compute_reference_output(module, clip):
    """For one clip [T, C, H, W]."""
    channel_count = clip.shape[1]
    group_count = len(module.pyramid)
    group_size = channel_count // group_count
    shuffled = [None] * channel_count
    for group, filters in enumerate(module.pyramid):
        assert filters.shape == (group_size, 2 * group + 1)
        for index, taps in enumerate(filters):
            shuffled[index * group_count + group] = convolve_over_time(clip[:, group * group_size + index], taps)
    pyramid_features = torch.stack(shuffled, 1)
    masks = [compute_reference_gate(module, name, pyramid_features).sigmoid() for name in module.excitations]
    return clip + pyramid_features * (sum(masks) if masks else 1)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("excitations", [("ce", "cte", "ste"), ("ce",), ("cte",), ("ste",), ("se",), ()], ids=str)
def test_tpenets_module_follows_its_equations(excitations, groups):
    module = PyramidExcitation(32, 3, groups, excitations).double()
    features = torch.randn(2, 5, 32, 3, 3, dtype=torch.float64, requires_grad=True)
    assert module(features).equal(features)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    assert_values_and_gradients_close(
        module(features),
        torch.stack([compute_reference_output(module, clip) for clip in features]),
        [features, *module.parameters()],
    )


@pytest.mark.parametrize(("backbone", "pattern"), [("resnet18", "2110"), ("resnet50", "0121")])
def test_the_network_is_timms_with_a_shift_before_each_first_convolution(backbone, pattern):
    model = create_model("tsm", 3, pretrained=False, backbone=backbone, shift=pattern, dropout=0).double()
    reference_model = timm.create_model(backbone, num_classes=0).double()
    reference_model.load_state_dict(model.backbone.state_dict())
    for stage, count in enumerate(pattern, 1):
        for block, _ in itertools.product(getattr(reference_model, f"layer{stage}"), range(int(count))):
            block.conv1.register_forward_pre_hook(
                lambda _, inputs: torch.cat(list(map(shift_by_one_frame, inputs[0].split(3))))
            )
    video = torch.randn(2, 3, 3, 32, 32, dtype=torch.float64, requires_grad=True)
    assert_values_and_gradients_close(
        model(video), model.head(reference_model(video.flatten(0, 1))).view(2, 3, 3).mean(1), [video]
    )


@pytest.mark.parametrize(
    ("name", "class_count", "options", "expected_count"),
    [
        ("tsn", 2, {}, 23_512_130),
        ("ptsm", 400, {}, 24_327_632),
        ("tpenet", 174, {}, 24_099_744),
        ("tpenet", 174, {"position": "a"}, 23_864_558 + 2_136_330),
        ("tpenet", 174, {"position": "c"}, 23_864_558 + 225_925),
        ("tpenet", 174, {"position": "d"}, 23_864_558 + 2_665_105),
    ],
)
def test_parameter_counts_match_known_values(name, class_count, options, expected_count):
    with torch.device("meta"):
        assert (
            sum(
                parameter.numel()
                for parameter in create_model(name, class_count, pretrained=False, **options).parameters()
            )
            == expected_count
        )


def test_multiply_adds_match_the_known_count_for_resnet50():
    with torch.device("meta"):
        model = create_model("ptsm", 2, pretrained=False)
    input_spec = Config().create_input_spec(["a", "b"])
    multiply_adds = count_multiply_adds(model.to_empty(device="cpu"), input_spec, torch.device("cpu"))
    assert multiply_adds == 8 * 4_087_136_256 + 2 * 2048


def test_resnet50_shifts_in_every_block_and_resnet101_in_every_other_block():
    with torch.device("meta"):
        resnet50 = create_model("ptsm", 2, pretrained=False, backbone="resnet50")
        resnet101 = create_model("ptsm", 2, pretrained=False, backbone="resnet101")
    assert resnet50.shift_distances == [1] * 13 + [0] * 3
    assert resnet101.shift_distances[:9] == [1, 0, 1, 1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(2, 16, 3, 32, 32), (4, 4, 3, 40, 72)])
def test_clips_in_a_batch_are_independent_at_any_length_or_size(name, shape):
    model = create_random_model(name)
    video = torch.randn(shape)
    with torch.no_grad():
        batched_logits = model(video)
        torch.testing.assert_close(
            batched_logits, torch.cat([model(clip[None]) for clip in video]), atol=1e-3, rtol=1e-3
        )
        assert torch.allclose(model(video.flip(1)), batched_logits, atol=1e-4, rtol=1e-4) == (name == "tsn")


@pytest.mark.parametrize(
    "options", [{"position": "a"}, {"position": "d", "shared_ste": True}, {"groups": 8, "excitations": ["se"]}], ids=str
)
def test_tpenets_ablations_give_every_parameter_a_gradient(options):
    model = create_random_model("tpenet", **options)
    model(torch.randn(1, 4, 3, 32, 32)).sum().backward()
    assert all(parameter.grad.any() for key, parameter in model.named_parameters() if "pyramid" in key or "ste" in key)


def test_with_double_shifts_even_and_odd_frames_never_mix():
    model = create_random_model("tsm2")
    video = torch.randn(1, 8, 3, 32, 32)
    single_shift_model = create_random_model("tsm")
    single_shift_model.load_state_dict(model.state_dict())
    torch.testing.assert_close(
        model(video), (single_shift_model(video[:, ::2]) + single_shift_model(video[:, 1::2])) / 2, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", MODELS)
def test_only_temporal_models_learn_the_order_of_frames(name):
    """Clips fade in or out. Each comes with its reverse, which has the other label."""

    def generate_batch(pair_count):
        clips = torch.linspace(-1, 1, 4).view(4, 1, 1, 1) + 0.3 * torch.randn(pair_count, 1, 3, 16, 16)
        return torch.cat([clips, clips.flip(1)]), torch.arange(2).repeat_interleave(pair_count)

    model = create_model(name, 2, pretrained=False, backbone="resnet18", dropout=0)
    stepper = Stepper(model, Config(precision="float32"), DistributedContext(torch.device("cpu")))
    step_count = 60 if name == "tpenet" else 30  # TPENet's modules start as the identity.
    for _ in range(step_count):
        stepper.run_step(*generate_batch(4), 0.005)
    video, labels = generate_batch(50)
    accuracy = (model.eval()(video).argmax(1) == labels).float().mean()
    if name == "tsn":
        assert abs(accuracy - 0.5) < 0.02
    else:
        assert accuracy > 0.95


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("p-tsm", {}, "tsn, tsm, tsm2, ptsm, tpenet"),
        ("tsm", {"shift": 1110}, "four digits"),
        ("tsm", {"position": "c"}, "for tpenet"),
        ("tsm", {"backbone": "vgg16"}, "resnet18"),
        ("tpenet", {"backbone": "resnet18", "position": "c"}, "a, b, d"),
        ("tpenet", {"groups": 3}, "1, 2, 4"),
        ("nowhere:model", {}, "Cannot find"),
    ],
)
def test_invalid_model_options_are_rejected(name, options, message):
    with torch.device("meta"), pytest.raises(UsageError, match=message):
        create_model(name, 2, pretrained=False, **options)
