"""Decoding of the formats, orientations and corrupt files that users supply."""

import base64
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from tests.support.photo_formats import (
    FORMAT_ENCODERS,
    GRAYSCALE_IMAGE,
    REFERENCE_IMAGE,
    encode_16_bit_grayscale,
    encode_image,
)
from wsmial_core.errors import PhotoError
from wsmial_core.photos.decoding import decode_photo, strip_webp_orientation

INVERSE_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def assert_decodes_to(data, expected):
    decoded = decode_photo(data)
    assert decoded.size == expected.size
    assert np.abs(np.asarray(decoded.image, int) - np.asarray(expected.convert("RGB"))).mean() < 4


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encode_with_rotation_metadata(image_format, metadata_type):
    """Encode the reference image with metadata that specifies a quarter turn."""
    exif = make_exif(6)
    if metadata_type == "trailing exif":
        chunk, png = b"eXIf" + exif.tobytes()[6:], encode_image(REFERENCE_IMAGE, image_format)
        length, checksum = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
        return png[:-12] + length + chunk + checksum + png[-12:]
    xmp = b'<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="6"/>'
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", xmp)
    options = {
        "exif": {"exif": exif},
        "xmp": {"xmp": xmp, "pnginfo": png_info},
        "corrupt exif": {"exif": b"Exif\0\0II*\0\x08"},
    }
    return encode_image(REFERENCE_IMAGE, image_format, **options[metadata_type])


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_photo__applies_exif_orientation(image_format, orientation):
    stored_image = REFERENCE_IMAGE
    if orientation > 1:
        stored_image = REFERENCE_IMAGE.transpose(INVERSE_TRANSPOSE_BY_ORIENTATION[orientation])
    data = encode_image(stored_image, image_format, exif=make_exif(orientation), quality=92)
    assert_decodes_to(data, REFERENCE_IMAGE)


@pytest.mark.slow
def test_decode_photo__matches_browser_orientation(browser):
    script = """async source => {
        const image = new Image(); image.src = source; await image.decode();
        return [image.naturalWidth, image.naturalHeight] }"""
    cases = [
        (image_format, metadata_type)
        for image_format in ("JPEG", "PNG", "WEBP", "AVIF")
        for metadata_type in ("exif", "xmp")
    ]
    page, browser_sizes, decoded_sizes = browser.new_page(), {}, {}
    for case in [*cases, ("PNG", "trailing exif"), ("JPEG", "corrupt exif")]:
        data = encode_with_rotation_metadata(*case)
        url = f"data:image/{case[0].lower()};base64,{base64.b64encode(data).decode()}"
        browser_sizes[case] = tuple(page.evaluate(script, url))
        photo = decode_photo(strip_webp_orientation(data))
        decoded_sizes[case] = photo.image.size
        assert photo.size == photo.image.size
    page.close()
    assert decoded_sizes == browser_sizes
    assert len(set(browser_sizes.values())) == 2


def test_decode_photo__ignores_xmp_orientation():
    assert_decodes_to(encode_with_rotation_metadata("JPEG", "xmp"), REFERENCE_IMAGE)


@pytest.mark.parametrize("format_name", FORMAT_ENCODERS)
def test_decode_photo__converts_to_srgb(format_name):
    assert_decodes_to(FORMAT_ENCODERS[format_name](), REFERENCE_IMAGE)


def test_decode_photo__scales_16_bit_grayscale():
    assert_decodes_to(encode_16_bit_grayscale(), GRAYSCALE_IMAGE)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(encode_image(REFERENCE_IMAGE, "JPEG")[:4000], "cut short", id="truncated"),
        pytest.param(b"<html>", "web page", id="html"),
        pytest.param(b"", "not a photo", id="empty"),
    ],
)
def test_decode_photo__reports_cause_of_invalid_data(data, message):
    with pytest.raises(PhotoError, match=message):
        decode_photo(data)


@pytest.mark.parametrize("progressive", [False, True])
def test_decode_photo__reads_jpeg_that_lacks_only_its_end_marker(progressive):
    data = encode_image(REFERENCE_IMAGE, "JPEG", progressive=progressive, quality=92)
    for short_side in (None, 64):
        assert decode_photo(data[:-2], short_side) == decode_photo(data, short_side)
        with pytest.raises(PhotoError, match="cut short"):
            decode_photo(data[:-200], short_side)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits allocations only on Linux")
@pytest.mark.parametrize("side", [9100, 60_000])
def test_decode_photo__rejects_excess_pixels_within_resource_limits(side):
    png = bytearray(encode_image(Image.new("RGB", (40, 40)), "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    script = (
        "import resource, sys; from wsmial_core.photos.decoding import decode_photo;"
        "resource.setrlimit(resource.RLIMIT_DATA, (250 << 20,) * 2);"
        "resource.setrlimit(resource.RLIMIT_CPU, (10, 10)); decode_photo(sys.stdin.buffer.read())"
    )
    process = subprocess.run([sys.executable, "-c", script], input=png, capture_output=True)
    assert b"over 80 megapixels" in process.stderr
