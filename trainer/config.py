"""A run's settings: from a YAML file, then from overrides. docs/training.md describes each."""

import codecs
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import yaml
from pydantic_core import ArgsKwargs

from vidprep.errors import UsageError
from vidprep.imports import is_import_path
from vidprep.inference import InputSpec
from vidprep.trainer.backbones import IMAGENET_NORMALIZATION, get_normalization
from vidprep.trainer.setting_types import (
    LOWERCASE,
    UPPERCASE,
    Boolean,
    DeviceName,
    FrameSize,
    Items,
    Name,
    NonNegativeInteger,
    NonNegativeNumber,
    Nullable,
    PathOrUrl,
    PositiveFraction,
    PositiveInteger,
    PositiveNumber,
    PositiveNumberOrNone,
    ProperFraction,
    Seed,
    ShiftPattern,
)

# The value of `init` in a config whose initial weights were not published, so that the user must supply them.
INIT_REQUIRED = "required"
# A run may be resumed with other values for these settings.
RESUME_OVERRIDABLE_KEYS = ("device", "backend", "workers", "compile", "save_minutes", "test", "cache")
_BUILTIN_CONFIG_DIRECTORY = Path(__file__).parent / "configs"
# Other toolkits' names for settings, which `difflib` would not match.
_SUGGESTED_KEYS = {"learning_rate": "lr", "num_segments": "segments", "frames": "segments"}
_CropName = Literal["multi_scale", "random_resized", "short_side_jitter", "whole_frame", "zoom"]


class _InvalidValueError(UsageError):
    """Carries the key, so that `_create_config` can add the file and line that set it."""

    key = ""


@pydantic.dataclasses.dataclass(
    frozen=True, kw_only=True, config=pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
)
class Config:
    """The settings of a training run. The field names are also the keys in config files, checkpoints and results.

    A field accepts a Python value, or text as on the command line: `milestones=(10, 20)` or `milestones="10,20"`.

    Raises:
        UsageError: If a key is unknown, a value is invalid, or two settings conflict.
    """

    model: Name = "ptsm"
    backbone: Name = "resnet50"
    shift: ShiftPattern = None
    position: Annotated[Literal["a", "b", "c", "d"], LOWERCASE] = "b"
    groups: NonNegativeInteger = 4
    excitations: Items[Annotated[Literal["ce", "cte", "ste", "se"], LOWERCASE]] = ("ce", "cte", "ste")
    shared_ste: Boolean = False
    dropout: ProperFraction = 0.5
    pretrained: Boolean = True
    init: Nullable[PathOrUrl] = None
    init_classes: Nullable[PathOrUrl] = None

    protocol: Nullable[str] = None
    segments: NonNegativeInteger = 8
    size: FrameSize = 224
    sampling: Annotated[Literal["full", "tsm"], LOWERCASE] = "full"
    stride: Nullable[NonNegativeInteger] = None
    layout: Annotated[Literal["TCHW", "CTHW"], UPPERCASE] = "TCHW"
    difference_seconds: PositiveNumberOrNone = None
    stack_differences: Boolean = False
    mean: Nullable[Items[NonNegativeNumber]] = None
    std: Nullable[Items[NonNegativeNumber]] = None
    crop: Annotated[_CropName, LOWERCASE] = "multi_scale"
    min_crop_area: Nullable[PositiveFraction] = None
    augment: Items[Annotated[Literal["colour", "grey", "rotate", "erase"], LOWERCASE]] = ()
    flip: Nullable[Boolean] = None
    balanced: Boolean = False
    sample_weight: Nullable[str] = None
    views: Name = "centre"

    epochs: NonNegativeInteger = 10
    batch_size: PositiveInteger = 8
    accumulate: PositiveInteger = 1
    optimiser: Annotated[Literal["sgd", "adamw"], LOWERCASE] = "sgd"
    lr: PositiveNumber = 0.002
    momentum: ProperFraction = 0.9
    weight_decay: NonNegativeNumber = 5e-4
    schedule: Annotated[Literal["cosine", "step", "decay"], LOWERCASE] = "cosine"
    milestones: Items[NonNegativeInteger] = ()
    gamma: PositiveNumber = 0.1
    warmup_epochs: NonNegativeInteger = 0
    warmup_steps: NonNegativeInteger = 0
    clip_gradient: PositiveNumberOrNone = 20.0
    label_smoothing: ProperFraction = 0.0
    mixup: NonNegativeNumber = 0.0
    ema_decay: ProperFraction = 0.0
    partial_bn: Boolean = False
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], LOWERCASE] = "auto"
    seed: Seed = 0

    test: Boolean = True
    device: Nullable[DeviceName] = None
    backend: Annotated[Literal["auto", "cpu", "dali"], LOWERCASE] = "auto"
    workers: Nullable[NonNegativeInteger] = None
    cache: Nullable[PathOrUrl] = None
    compile: Boolean = False
    save_minutes: NonNegativeNumber = 10.0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, arguments: ArgsKwargs) -> ArgsKwargs:
        keyword_arguments = {_normalize_key(key): value for key, value in (arguments.kwargs or {}).items()}
        return ArgsKwargs(arguments.args, keyword_arguments)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _validate_value(
        cls, value: object, handler: pydantic.ValidatorFunctionWrapHandler, info: pydantic.ValidationInfo
    ) -> Any:
        try:
            return handler(value.strip() if isinstance(value, str) else value)
        except pydantic.ValidationError as validation_error:
            expectation = validation_error.errors()[0]["msg"].removeprefix("Input should be ")
            error = _InvalidValueError(f"{info.field_name} is {value!r}, but must be {expectation}.")
            error.key = str(info.field_name)
            raise error from None

    def __post_init__(self) -> None:
        if self.schedule == "step" and not self.milestones:
            raise UsageError("schedule=step requires milestones. Add them, as in milestones=10,20.")
        if self.milestones and self.schedule != "step":
            raise UsageError(
                f"milestones requires schedule=step, but schedule is {self.schedule!r}. "
                "Set schedule=step, or milestones=none."
            )
        if self.init_classes and not self.init:
            raise UsageError("init_classes names the classes of the weights in init, which is not set. Add init=PATH.")
        if self.min_crop_area is not None and self.crop not in ("random_resized", "zoom"):
            raise UsageError(
                f"min_crop_area requires crop=random_resized or crop=zoom, but crop is {self.crop!r}. "
                "Change crop, or set min_crop_area=none."
            )
        if self.stack_differences and self.difference_seconds is None:
            raise UsageError(
                "stack_differences=true requires difference_seconds. Set that, or stack_differences=false."
            )

    @property
    def frames_per_segment(self) -> int:
        """The number of frames from which each of the model's images is computed."""
        if self.difference_seconds is None:
            return 1
        return 4 if self.stack_differences else 2

    def resolve_normalization(self) -> "Config":
        """These settings, with the backbone's `mean` and `std` for each of the two that is not set."""
        if self.mean is not None and self.std is not None:
            return self
        default = IMAGENET_NORMALIZATION if is_import_path(self.model) else get_normalization(self.backbone)
        return replace(self, mean=self.mean or default.mean, std=self.std or default.std)

    def create_input_spec(self, classes: Sequence[str]) -> InputSpec:
        """The input that a model with these settings and `classes` expects."""
        resolved = self.resolve_normalization()
        assert resolved.mean is not None and resolved.std is not None
        return InputSpec(
            classes=tuple(classes),
            segments=self.segments,
            frames_per_segment=self.frames_per_segment,
            frame_gap_seconds=self.difference_seconds,
            size=self.size,
            views=self.views,
            sampling=self.sampling,
            stride=self.stride,
            layout=self.layout,
            mean=resolved.mean,
            std=resolved.std,
        )

    def to_dict(self) -> dict[str, Any]:
        """The form that checkpoints and results store."""
        return asdict(self)

    def to_yaml(self) -> bytes:
        """The content of a config file with these settings."""
        return yaml.safe_dump(self.to_dict(), sort_keys=False, default_flow_style=None, allow_unicode=True).encode()


class _Setting(NamedTuple):
    key: str
    value: object
    # The prefix for an error message about this setting, such as "mine.yaml, line 3: ".
    location: str = ""


def list_builtin_configs() -> list[str]:
    return sorted(path.stem for path in _BUILTIN_CONFIG_DIRECTORY.glob("*.yaml"))


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """`["LR=1e-3"]` gives `{"lr": "1e-3"}`. `Config` parses the values."""
    overrides = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not separator:
            raise UsageError(f"{argument!r} is not a setting. Write key=value, with no spaces, as in lr=1e-3.")
        overrides[_normalize_key(key)] = text
    return overrides


def load_config(name_or_path: str | os.PathLike[str], override_arguments: Iterable[str] = ()) -> Config:
    """Load a built-in config or a YAML file, with `key=value` arguments applied."""
    return resolve_config(name_or_path, parse_overrides(override_arguments))


def resolve_config(base: str | os.PathLike[str] | Config, overrides: Mapping[str, object]) -> Config:
    """Apply `overrides` to a built-in config, a YAML file or a `Config`. Only the combination is validated."""
    if isinstance(base, Config):
        settings = [_Setting(key, value) for key, value in base.to_dict().items()]
    elif isinstance(base, str | os.PathLike):
        settings = list(_read_config_file(_find_config_file(base)))
    else:
        raise UsageError(f"config is {base!r}, but must be a built-in config's name, a YAML file's path or a Config.")
    return _create_config([*settings, *(_Setting(key, value) for key, value in overrides.items())])


def parse_stored_config(values: Mapping[str, Any]) -> Config:
    """From a checkpoint or results.json."""
    if values.get("views") == "efficient":  # 0.2.0 accepted and stored this name for the centre view.
        values = {**values, "views": "centre"}
    return _create_config(_Setting(key, value, "The stored settings: ") for key, value in values.items())


def _create_config(settings: Iterable[_Setting]) -> Config:
    """A later setting replaces an earlier one that has the same key."""
    settings_by_key = {_normalize_key(setting.key, setting.location): setting for setting in settings}
    values: dict[str, Any] = {key: setting.value for key, setting in settings_by_key.items()}
    try:
        return Config(**values)
    except _InvalidValueError as error:
        raise UsageError(f"{settings_by_key[error.key].location}{error}") from None


def _normalize_key(key: str, location: str = "") -> str:
    """`Clip-Gradient` gives `clip_gradient`. An unknown key raises an error that suggests the closest one."""
    valid_keys = [field.name for field in fields(Config)]
    normalized_key = key.strip().lower().replace("-", "_")
    if normalized_key not in valid_keys:
        closest_key = difflib.get_close_matches(normalized_key, valid_keys, n=1, cutoff=0)[0]
        suggestion = _SUGGESTED_KEYS.get(normalized_key, closest_key)
        raise UsageError(f"{location}There is no setting {key!r}. Did you mean {suggestion}?")
    return normalized_key


def _find_config_file(name_or_path: str | os.PathLike[str]) -> Path:
    builtin_names = list_builtin_configs()
    if name_or_path in builtin_names:
        return _BUILTIN_CONFIG_DIRECTORY / f"{name_or_path}.yaml"
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        close_names = difflib.get_close_matches(path.stem, builtin_names, n=1)
        hint = f" Did you mean {close_names[0]}?" if close_names else ""
        raise UsageError(
            f"There is no config {os.fspath(name_or_path)!r}.{hint} "
            f"Name a YAML file, or one of: {', '.join(builtin_names)}."
        )
    return path


def _decode_config_text(content: bytes) -> str:
    """Text that is copied from a web page may contain no-break spaces, which YAML does not treat as spaces."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    return text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{NARROW NO-BREAK SPACE}", " ")


def _read_config_file(path: Path) -> Iterator[_Setting]:
    """Values stay text for `Config` to parse: YAML's own rules would read 0010 as 8, and 1e-3 as a string."""
    try:
        document = yaml.compose(_decode_config_text(path.read_bytes()), yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UsageError(f"{path} is not valid YAML. Correct this error, and save it as UTF-8:\n{error}") from None
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path} contains no settings. Write one `key: value` on each line.")
    seen_keys = set()
    for key_node, value_node in document.value:
        location = f"{path}, line {key_node.start_mark.line + 1}: "
        item_nodes = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key_node, *item_nodes)):
            raise UsageError(f"{location}settings do not nest. Write one `key: value` on each line.")
        key = _normalize_key(key_node.value, location)
        if key in seen_keys:
            raise UsageError(f"{location}{key} is set twice. Remove one.")
        seen_keys.add(key)
        yield _Setting(key, ",".join(node.value for node in item_nodes), location)
