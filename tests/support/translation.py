"""Helpers for checking translated text."""

import re

import pytest

from ls_backend.i18n import Language
from wsmial_core.errors import PhotoError
from wsmial_core.photos.decoding import decode_photo

CHINESE = Language("zh")


def find_english_phrases(html):
    """Return each pair of consecutive English words outside the markup."""
    text = re.sub(r'<(style|p lang="en")>.*?</(style|p)>|<[^>]*>', "|", html, flags=re.DOTALL)
    return set(re.findall(r"\b[A-Za-z][a-z]+ [a-z]{2,}\b", text))


def get_photo_error_message():
    """Return the translatable message for a file that is not a photo."""
    with pytest.raises(PhotoError) as error_info:
        decode_photo(b"<html>")
    return str(error_info.value)
