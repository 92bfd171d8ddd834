"""An image file as the pixels that a model takes: decoded, turned upright, resized and cropped.

Pillow does each step in integers, so every machine gets the same pixels. Its shortcuts, `draft` and
`reducing_gap`, are not used: they give other pixels than the models were trained on.
"""

import io
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from batchproof.bundle.manifest import ImageRecipe
from batchproof.errors import InputError, first_line
from batchproof.tensors import Array

# JPEG's own limit. Resizing keeps a weight for each pixel of a side, however thin the image is.
_LONGEST_SIDE = 65_535
# Encoders write about ten. Each costs a pass over the whole image, and may take only a few bytes.
_MOST_SCANS = 256
# A thin strip would grow past this when resized, so only its middle is.
_MOST_RESIZED = 2**24

# `Image.open` would try other formats too, and apply a pixel limit that is the whole process's.
_FORMATS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
# By EXIF's orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_pixels(given: bytes | Image.Image, recipe: ImageRecipe, most_pixels: float) -> Array:
    """[height, width, channels] of uint8. The image's size is checked before it is decoded."""
    try:
        image = _open(given) if isinstance(given, bytes) else given
        _check_size(image, most_pixels)
        image.load()
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        image = _in_8_bits(image, "RGB" if recipe.channels == 3 else "L")
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:  # WebP's reader checks the header itself.
        raise InputError("The image has more pixels than the limit. Make it smaller.") from None
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        raise InputError(f"The image is damaged or cut short: {first_line(error)}.") from None
    if turn is not None:
        image = image.transpose(turn)
    return np.asarray(_resize_and_crop(image, recipe)).reshape(recipe.shape)


def _open(file: bytes) -> Image.Image:
    reader = next((kind for start, kind in _FORMATS.items() if file.startswith(start)), None)
    if reader is None:
        raise InputError("The file is not a JPEG, PNG or WebP image.")
    image = reader(io.BytesIO(file))
    if image.info.get("progressive") and file.count(b"\xff\xda") > _MOST_SCANS:
        raise InputError(f"The JPEG has over {_MOST_SCANS} scans. Save it again.")
    return image


def _check_size(image: Image.Image, most_pixels: float) -> None:
    width, height = image.size
    size = f"The image is {width:,} by {height:,} pixels"
    if width * height > most_pixels:
        raise InputError(f"{size}, over the limit of {most_pixels:,} in all. Make it smaller.")
    if not (0 < width <= _LONGEST_SIDE and 0 < height <= _LONGEST_SIDE):
        raise InputError(f"{size}, and a side may have from 1 to {_LONGEST_SIDE:,}.")


def _in_8_bits(image: Image.Image, mode: str) -> Image.Image:
    """Transparency is dropped, as timm's and transformers' loaders drop it."""
    if image.mode in ("I", "F"):
        raise InputError(f"An image of mode {image.mode} does not say which value is white.")
    if image.mode.startswith("I;16"):  # `convert` would make all but the darkest greys white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":  # Going straight to RGB warns if the palette has transparency.
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _resize_and_crop(image: Image.Image, recipe: ImageRecipe) -> Image.Image:
    if isinstance(recipe.resize, int):
        shorter = min(image.size)
        width, height = (recipe.resize * side // shorter for side in image.size)
    else:
        height, width = recipe.resize
    crop_height, crop_width = recipe.crop
    rounded = round if recipe.margin == "round" else int
    left, top = rounded((width - crop_width) / 2), rounded((height - crop_height) / 2)
    right, bottom = left + crop_width, top + crop_height
    resample = Image.Resampling[recipe.resample.upper()]
    if width * height <= _MOST_RESIZED:
        return image.resize((width, height), resample).crop((left, top, right, bottom))
    box = (
        left * image.width / width,
        top * image.height / height,
        right * image.width / width,
        bottom * image.height / height,
    )
    return image.resize((crop_width, crop_height), resample, box)


def made_up_files() -> list[bytes]:
    """Small images of each format, with odd sizes and fine detail, so that a wrong step shows."""
    rng = np.random.default_rng(0)
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6

    def file(size: tuple[int, int], mode: str, format: str, **options: object) -> bytes:
        coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8))
        smooth = coarse.resize(size, Image.Resampling.BICUBIC)
        grain = Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8))
        content = io.BytesIO()
        Image.blend(smooth, grain, 0.125).convert(mode).save(content, format, **options)
        return content.getvalue()

    return [
        file((413, 301), "RGB", "JPEG"),
        file((150, 97), "RGB", "JPEG", progressive=True, exif=sideways),
        file((61, 83), "L", "PNG"),
        file((131, 90), "RGB", "WEBP"),
    ]
