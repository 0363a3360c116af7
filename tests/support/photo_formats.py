"""Encodes one synthetic photo in the file formats that cameras and editors produce."""

import io

import numpy as np
from PIL import Image, ImageCms

import wsmial_core.photos.decoding  # noqa: F401  # Registers the HEIF encoder.
from wsmial_core.photos.synthetic import generate_tongue

REFERENCE_IMAGE = generate_tongue(3, marked=True).image
GRAYSCALE_IMAGE = REFERENCE_IMAGE.convert("L")


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_16_bit_grayscale():
    return encode_image(Image.fromarray(np.asarray(GRAYSCALE_IMAGE).astype(np.uint16) * 257), "PNG")


def encode_with_swapped_channels():
    """Swap red and blue in both the pixels and the ICC profile, so that the profile matters."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped_image = Image.merge("RGB", REFERENCE_IMAGE.split()[::-1])
    return encode_image(swapped_image, "PNG", icc_profile=profile)


FORMAT_ENCODERS = {
    "progressive": lambda: encode_image(REFERENCE_IMAGE, "JPEG", progressive=True, quality=92),
    "cmyk": lambda: encode_image(REFERENCE_IMAGE.convert("CMYK"), "JPEG", quality=92),
    "alpha": lambda: encode_image(REFERENCE_IMAGE.convert("RGBA"), "PNG"),
    "palette": lambda: encode_image(REFERENCE_IMAGE.quantize(), "PNG"),
    "icc": encode_with_swapped_channels,
    "invalid icc": lambda: encode_image(REFERENCE_IMAGE, "PNG", icc_profile=b"nonsense"),
    "bmp": lambda: encode_image(REFERENCE_IMAGE, "BMP"),
    "webp": lambda: encode_image(REFERENCE_IMAGE, "WEBP", quality=92),
    "tiff": lambda: encode_image(REFERENCE_IMAGE, "TIFF", compression="tiff_lzw"),
    "heic": lambda: encode_image(REFERENCE_IMAGE, "HEIF", quality=90),
}
"""Functions that each return `REFERENCE_IMAGE` as the bytes of a file."""
