"""Decodes bytes to an upright sRGB image."""

import io
import math
import struct
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener

from wsmial_core.errors import PhotoError
from wsmial_core.messages import join_list, msg

register_heif_opener()

MAX_BYTES = 200_000_000
MAX_PIXELS = 80_000_000
MIN_SIDE = 32
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "AVIF")
FILE_TOO_LARGE_MESSAGE = msg(
    "The file is over {limit} MB. Save it as a smaller JPEG.", limit=MAX_BYTES // 10**6
)
_TOO_MANY_PIXELS_MESSAGE = msg(
    "The photo is over {limit} megapixels. Save a smaller copy.", limit=MAX_PIXELS // 10**6
)
_JPEG_START_MARKER, _JPEG_END_MARKER = b"\xff\xd8", b"\xff\xd9"
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class DecodedPhoto:
    """An upright sRGB image, which may be downscaled."""

    image: Image.Image
    size: tuple[int, int]
    """The width and height of the upright photo at full resolution, in pixels."""


def open_photo(data: bytes) -> Image.Image:
    """Parse the header of a photo without decoding its pixels.

    Raises:
        PhotoError: The format is not in `FORMATS`, or the photo violates a size limit.
    """
    if len(data) > MAX_BYTES:
        raise PhotoError(FILE_TOO_LARGE_MESSAGE)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise PhotoError(_TOO_MANY_PIXELS_MESSAGE) from error
    except (UnidentifiedImageError, OSError, ValueError) as error:
        raise PhotoError(
            msg(
                "This is not a photo in a known format ({names}). It may be a web page or a "
                "damaged file; replace it with the original.",
                names=join_list(FORMATS),
            ),
            retryable=True,
        ) from error
    if image.width * image.height > MAX_PIXELS:
        raise PhotoError(_TOO_MANY_PIXELS_MESSAGE)
    if min(image.size) < MIN_SIDE:
        raise PhotoError(
            msg("The photo is under {min_side} pixels across. Use the original.", min_side=MIN_SIDE)
        )
    return image


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation (1 to 8) of an image whose pixels are not yet loaded.

    Like browsers, and unlike Pillow's `getexif`, this ignores XMP, and PNG EXIF data that is in a
    text chunk or follows the pixel data. Pillow opens TIFF and HEIF images upright.
    """
    if image.format not in ("JPEG", "MPO", "PNG", "AVIF", "WEBP"):
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, TypeError, struct.error:
        return 1
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def strip_webp_orientation(data: bytes) -> bytes:
    """Disable the EXIF chunk of a WebP file that has an orientation; return other data unchanged.

    Browsers ignore the EXIF data of a WebP file, and annotators draw boxes on the displayed image.
    """
    offset = 12
    while data[8:12] == b"WEBP" and offset < len(data):
        if data[offset : offset + 4] == b"EXIF" and get_exif_orientation(open_photo(data)) != 1:
            return data[:offset] + b"JUNK" + data[offset + 4 :]
        chunk_size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + chunk_size + chunk_size % 2
    return data


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and height in pixels after the EXIF orientation is applied."""
    return (image.height, image.width) if get_exif_orientation(image) >= 5 else image.size


def decode_photo(data: bytes, short_side: int | None = None) -> DecodedPhoto:
    """Decode a photo to an upright sRGB image.

    Args:
        data: The content of the file.
        short_side: If given, the image is downscaled by an integer factor such that its shorter
            side retains at least this many pixels.

    Raises:
        PhotoError: `open_photo` rejects the data, or the pixel data is truncated or corrupt.
    """
    try:
        return _decode_photo(data, short_side)
    except PhotoError:
        if not _lacks_only_end_marker(data):
            raise
    return _decode_photo(data + _JPEG_END_MARKER, short_side)


def _lacks_only_end_marker(data: bytes) -> bool:
    """Return whether `data` is a JPEG file that has all its pixels, but no end marker."""
    if not data.startswith(_JPEG_START_MARKER):
        return False
    # With the marker, any truncated file decodes. Only a complete one ignores added padding.
    try:
        unpadded_pixels, padded_pixels = (
            open_photo(data + padding + _JPEG_END_MARKER).tobytes()
            for padding in (b"", bytes(range(1, 255)))
        )
    except PhotoError, OSError:
        return False
    return unpadded_pixels == padded_pixels


def _decode_photo(data: bytes, short_side: int | None) -> DecodedPhoto:
    image = open_photo(data)
    size = get_upright_size(image)
    transpose = _TRANSPOSE_BY_ORIENTATION.get(get_exif_orientation(image))
    factor = max(1, min(image.size) // short_side) if short_side else 1
    try:
        image.draft(None, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        image.load()
        if transpose is not None:
            image = image.transpose(transpose)
        icc_profile = image.info.get("icc_profile")
        image = _convert_to_8_bit(image)
        if short_side and min(image.size) >= 2 * short_side:
            image = image.reduce(min(image.size) // short_side)
        return DecodedPhoto(_convert_to_srgb(image, icc_profile), size)
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        message = msg(
            "The photo is cut short or damaged ({error}). Replace it with the original.",
            error=error,
        ).with_web_text(msg("The photo is cut short or damaged. Replace it with the original."))
        raise PhotoError(message, retryable=True) from error


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # `Image.convert` clips 16-bit grayscale values to 255 instead of scaling them.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    if icc_profile and image.mode != "L":
        try:
            source, target = io.BytesIO(icc_profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
        except ImageCms.PyCMSError:
            pass  # Browsers also treat a photo with an invalid profile as sRGB.
    return image.convert("RGB")
