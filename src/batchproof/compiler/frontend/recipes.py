"""How an image becomes a model's input, as timm's or transformers' own files say."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from batchproof.bundle.manifest import ImageRecipe
from batchproof.compiler.frontend.settings import check_settings, unknown_setting
from batchproof.errors import BatchproofError

_LONGEST_SIDE = 4096
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}

_TIMM_FOLLOWED = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
# These describe the weights, or a second recipe that timm uses only if it is asked to.
_TIMM_HARMLESS = (
    "architecture", "classifier", "custom_load", "description", "first_conv", "fixed_input_size",
    "label_descriptions", "label_names", "label_offset", "license", "min_input_size", "notes",
    "num_classes", "origin_name", "origin_url", "paper_ids", "paper_name", "pool_size", "tag",
    "test_crop_pct", "test_input_size",
)  # fmt: skip

# By Pillow's numbers for them.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic")
_PROCESSOR_DEFAULTS: dict[str, Any] = {
    "do_resize": True, "size": 224, "resample": 3, "default_to_square": True,
    "do_center_crop": False, "crop_size": 224, "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": 0.5, "image_std": 0.5,
}  # fmt: skip
_BY_SHORTER_SIDE = {"default_to_square": False, "do_center_crop": True}
# transformers' image processors, each with the defaults in which it differs from those above.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _BY_SHORTER_SIDE | _CLIP,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
    "MobileNetV1": _BY_SHORTER_SIDE | {"size": 256, "resample": 2},
    "MobileNetV2": _BY_SHORTER_SIDE | {"size": 256, "resample": 2},
    "ViT": {"resample": 2},
}
_PROCESSOR_NAMES = ("image_processor_type", "feature_extractor_type")
# These are about arrays or labels. Every file is converted to RGB.
_PROCESSOR_HARMLESS = ("do_convert_rgb", "do_reduce_labels", "reduce_labels", "processor_class")


def timm_recipe(config: Mapping[str, Any], where: str) -> ImageRecipe:
    """`config` is the `pretrained_cfg`. It has `create_transform`'s defaults."""
    check_settings(config, where, (*_TIMM_FOLLOWED, *_TIMM_HARMLESS))
    channels, height, width = config.get("input_size") or (3, 224, 224)
    mode, share = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    scaled = math.floor(height / share), math.floor(width / share)
    if mode not in ("center", "squash"):
        raise unknown_setting(where, "crop_mode", mode)
    mean = config.get("mean") or _IMAGENET["image_mean"]
    if len(mean) != channels or (mode == "center" and height != width):
        raise unknown_setting(where, "input_size", config.get("input_size"))
    if (resample := config.get("interpolation") or "bicubic") not in _FILTERS:
        raise unknown_setting(where, "interpolation", resample)
    return checked_recipe(
        where,
        resize=scaled if mode == "squash" else scaled[0],
        crop=(height, width),
        resample=resample,
        margin="round",
        mean=mean,
        std=config.get("std") or _IMAGENET["image_std"],
    )


def transformers_recipe(config: Mapping[str, Any], where: str) -> ImageRecipe:
    """`config` is the content of `preprocessor_config.json`."""
    key = next((key for key in _PROCESSOR_NAMES if config.get(key)), _PROCESSOR_NAMES[0])
    stated = config.get(key) or "ViT"
    kind = stated.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if kind not in _PROCESSORS:
        raise unknown_setting(where, key, stated)
    defaults = _PROCESSOR_DEFAULTS | _PROCESSORS[kind]
    only = {"do_resize": True, "do_pad": False, "rescale_offset": False}
    only["default_to_square"] = defaults["default_to_square"]
    known = {*defaults, *_PROCESSOR_NAMES, *_PROCESSOR_HARMLESS} - only.keys()
    check_settings(config, where, known, {**only, "data_format": "channels_first"})
    settings = defaults | {key: value for key, value in config.items() if value is not None}
    if settings["resample"] not in range(len(_FILTERS)):
        raise unknown_setting(where, "resample", settings["resample"])

    resize, crop = _processor_sizes(settings, where)
    mean, std = _processor_statistics(settings)
    resample = _FILTERS[settings["resample"]]
    return checked_recipe(
        where, resize=resize, crop=crop, resample=resample, margin="floor", mean=mean, std=std
    )


def _processor_sizes(settings: Mapping[str, Any], where: str) -> tuple[Any, Any]:
    """What an image is resized to, and what is cropped from that."""

    def size(key: str, *, square: bool) -> int | tuple[int, int]:
        stated = settings[key]
        if isinstance(stated, dict):
            stated = {name: side for name, side in stated.items() if side is not None}
        match stated:
            case int(side):
                return (side, side) if square else side
            case {"shortest_edge": int(side), **rest} if not rest and key == "size":
                return side
            case {"height": int(height), "width": int(width), **rest} if not rest:
                return height, width
        raise unknown_setting(where, key, stated)

    resize = size("size", square=settings["default_to_square"])
    if "crop_pct" in settings:  # ConvNext's, which stretches a large image and crops a small one
        if settings["do_center_crop"] or not isinstance(resize, int):
            key = "do_center_crop" if settings["do_center_crop"] else "size"
            raise unknown_setting(where, key, settings[key])
        crop = resize, resize
        return (int(resize / settings["crop_pct"]) if resize < 384 else crop), crop
    if settings["do_center_crop"]:
        return resize, size("crop_size", square=True)
    if isinstance(resize, int):  # Each image would have a shape of its own.
        raise unknown_setting(where, "do_center_crop", False)
    return resize, resize


def _processor_statistics(settings: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """The mean and deviation of values from 0 to 1 that do the same as the processor's steps."""
    mean, std = (for_each_channel(settings[key], 3) for key in ("image_mean", "image_std"))
    divisor = std if settings["do_normalize"] else [1.0] * 3
    if not settings["do_normalize"]:
        mean = [0.0] * 3
    if settings.get("include_top"):  # EfficientNet's divides once more.
        divisor = [a * b for a, b in zip(divisor, std, strict=True)]
    white = 255 * settings["rescale_factor"] if settings["do_rescale"] else 255
    return [x / white for x in mean], [x / white for x in divisor]


def for_each_channel(values: float | Sequence[float], channels: int) -> list[float]:
    given = [values] if isinstance(values, int | float) else list(values)
    return given * channels if len(given) == 1 else given


def checked_recipe(where: str, **fields: Any) -> ImageRecipe:
    try:
        recipe = msgspec.convert(fields, ImageRecipe)
    except msgspec.ValidationError as error:
        raise BatchproofError(f"Cannot prepare images as {where} says: {error}.") from None
    resized = (recipe.resize,) * 2 if isinstance(recipe.resize, int) else recipe.resize
    problem = None
    if not all(1 <= side <= _LONGEST_SIDE for side in (*resized, *recipe.crop)):
        problem = f"a side has from 1 to {_LONGEST_SIDE} pixels"
    elif resized[0] < recipe.crop[0] or resized[1] < recipe.crop[1]:
        problem = f"the crop, {list(recipe.crop)}, is larger than the size, {list(resized)}"
    elif recipe.channels not in (1, 3) or len(recipe.std) != recipe.channels:
        problem = "the mean and the deviation each have three values, or one for a grey image"
    elif not all(map(math.isfinite, (*recipe.mean, *recipe.std))) or min(recipe.std) <= 0:
        problem = "the mean must be finite, and the deviation above 0"
    if problem:
        raise BatchproofError(f"Cannot prepare images as {where} says: {problem}.")
    return recipe
