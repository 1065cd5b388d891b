"""Configs, schedules and parameter groups."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_cli
from parsers import FORMAT_1_DIRECTORY

from vidprep.errors import UsageError
from vidprep.trainer import create_model
from vidprep.trainer.config import Config, list_builtin_configs, load_config, parse_stored_config, resolve_config
from vidprep.trainer.optimiser import compute_learning_rate, create_optimiser


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_configs_load_and_round_trip_through_yaml(name):
    config = load_config(name, ["shift=0010", "weight_decay=1e-5"])
    Path("written.yaml").write_bytes(config.to_yaml())
    assert load_config("written.yaml") == config
    assert name in run_cli("train", "--help")
    assert bool(config.init) == (name.startswith(("ptsm", "tpenet-ucf", "tpenet-hmdb")) and "imagenet" not in name)


def test_values_are_parsed_by_their_fields_type():
    expected = Config(shift="0010", lr=0.001, excitations=("ce", "ste"), flip=False, clip_gradient=None, protocol="1")
    Path("typed.yaml").write_text(
        "shift: 0010\nlr: 1e-3\nexcitations: [ce, ste]\nflip: no\nclip_gradient:\nprotocol: 1\n"
    )
    assert load_config("typed.yaml") == expected
    Path("windows.yaml").write_bytes("# Mine\r\n\r\nShift: [0,0,1,0]\r\nLR: 0,001\r\n".encode("utf-16"))
    assert (
        load_config("windows.yaml", ["excitations=CE,ste", "flip=False", "clip-gradient=none", "protocol=1"])
        == expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "line 1: There is no setting 'epoch'. Did you mean epochs"),
        ("learning_rate: 3", "Did you mean lr"),
        ("epochs: 2.5", "line 1: epochs is '2.5', but must be an integer of 0 or more"),
        ("epochs: 1.000", "an integer"),
        ("lr: nan", "a number greater than 0"),
        ("weight_decay: -1", "a number of 0 or more"),
        ("size: 32\nbatch_size: 0", "line 2: batch_size is '0', but must be an integer of 1 or more"),
        ("clip_gradient: 0", "greater than 0, or none"),
        ("dropout: 1", "less than 1"),
        ("flip: maybe", "flip is 'maybe', but must be true or false"),
        ("schedule: linear", "must be 'cosine', 'step' or 'decay'"),
        ("mean: [0.5, red]", "a number of 0 or more"),
        ("schedule: step", "requires milestones"),
        ("init_classes: sorted", "Add init=PATH"),
        ("lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("model:\n  name: tsm", "do not nest"),
        ("lr=1", "key: value"),
        ("milestones: [1, 2]", "schedule=step"),
        ("model: [", "not valid YAML"),
    ],
)
def test_an_invalid_config_file_is_rejected(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config("mine.yaml")


def test_configs_with_no_published_weights_require_init(colour_dataset_directory):
    assert "init=PATH" in run_cli("train", "tpenet-ucf101", "--data", colour_dataset_directory, expected_status=1)
    assert "Did you mean ptsm-hockey?" in run_cli(
        "train", "ptsm_hockey", "--data", colour_dataset_directory, expected_status=1
    )
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ptsm-rwf2000", {0: 0.001, 1: 0.0009, 2: 0.0009, 3: 0.00081, 99: 0.001 * 0.9**50}),
        ("tpenet-ucf101", {9: 0.002, 10: 0.0002, 19: 0.0002, 20: 0.00002}),
        ("tpenet-sthv1", {0: 0.001, 2.5: 0.0055, 5: 0.01, 27.5: 0.005, 50: 0}),
    ],
)
def test_learning_rates_follow_the_papers_schedules(name, expected):
    config = load_config(name)
    rates = {epoch: compute_learning_rate(config, int(epoch * 10), steps_per_epoch=10) for epoch in expected}
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(
    ("has_new_head", "expected_head_policies"), [(True, [(5, 5e-4), (10, 0)]), (False, [(1, 5e-4), (2, 0)])]
)
def test_parameter_groups_follow_tsm_and_exclude_frozen_batch_norms(has_new_head, expected_head_policies):
    with torch.device("meta"):
        model = create_model("tsm", 2, pretrained=False)
    groups = create_optimiser(model, Config(partial_bn=True), has_new_head).param_groups
    policies = {
        parameter: (group["lr_factor"], group["weight_decay"]) for group in groups for parameter in group["params"]
    }
    stem_parameters = (model.backbone.conv1.weight, model.backbone.bn1.weight, model.backbone.bn1.bias)
    assert [policies[parameter] for parameter in stem_parameters] == [(1, 5e-4), (1, 0), (1, 0)]
    assert [policies[model.head.weight], policies[model.head.bias]] == expected_head_policies
    assert len(policies) == 53 + 2 + 2  # The convolutions, the first batch norm and the head.


def test_builtin_names_are_case_insensitive_and_factory_names_are_not():
    config = load_config("quick", ["model=TPENet", "backbone=ResNet50", "views=3Crop"])
    assert (config.model, config.backbone, config.views) == ("tpenet", "resnet50", "3crop")
    assert load_config("quick", ["model=Nets:Mine"]).model == "Nets:Mine"


def test_a_setting_passed_as_an_option_gets_a_hint():
    assert "key=value, as in" in run_cli("train", "quick", "--data", "data", "--epochs", 5, expected_status=2)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("flip= ON ", True),
        ("flip=0", False),
        ("flip=NULL", None),
        ("stride=~", None),
        ("protocol=", None),
        ("epochs=+1_0", 10),
        ("layout=cthw", "CTHW"),
        ("shift=[2, 1, 1, 0]", "2110"),
        ("excitations=none", ()),
        ("mean=(0.5; .25 1)", (0.5, 0.25, 1.0)),
    ],
)
def test_alternative_spellings_of_values_are_accepted(argument, expected):
    key, _ = argument.split("=")
    assert getattr(load_config("quick", [argument]), key) == expected


def test_python_values_are_converted_to_types_that_can_be_stored():
    settings = {"init": Path("a.pt"), "device": torch.device("cpu"), "seed": np.int64(3), "lr": np.float64(0.5)}
    config = resolve_config(Config(schedule="step", milestones=[1, 2], dropout=0, shift=1110), settings)
    Path("written.yaml").write_bytes(config.to_yaml())
    assert load_config("written.yaml") == config
    assert (config.init, config.device, config.milestones, config.shift) == ("a.pt", "cpu", (1, 2), "1110")
    assert b"dropout: 0.0\n" in config.to_yaml()


def test_the_constructor_raises_usage_errors():
    with pytest.raises(UsageError, match="Did you mean epochs"):
        Config(epoch=3)
    with pytest.raises(UsageError, match="epochs is -1, but must be an integer"):
        Config(epochs=-1)


def test_a_stored_config_is_written_back_with_the_same_keys_order_and_types():
    stored_values = torch.load(FORMAT_1_DIRECTORY / "last.pt")["config"]
    values = parse_stored_config(stored_values).to_dict()
    assert repr({key: value for key, value in values.items() if key in stored_values}) == repr(stored_values)
    with pytest.raises(UsageError, match="The stored settings: size is 'big'"):
        parse_stored_config(stored_values | {"size": "big"})


def test_a_no_break_space_in_a_file_is_a_space():
    Path("pasted.yaml").write_text("epochs:\N{NO-BREAK SPACE}3\nlr: 0.1\n", "utf-8")
    assert load_config("pasted.yaml").epochs == 3
