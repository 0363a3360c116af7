"""Failed downloads of the pretrained weights, from a local server in the role of the model hub."""

from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, hf_hub_download

from tests.support.servers import run_http_server
from wsmial_core.errors import WsmialError
from wsmial_core.features import backbones

CONTENT = b"These are not weights."


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub that announces `CONTENT`, and sends `hub.body`."""

    def handle_request(request):
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"1"', "Content-Length": len(CONTENT)}
        return 200, headers, server.body if request.command == "GET" else b""

    with run_http_server(handle_request) as server:
        download = partial(hf_hub_download, endpoint=server.url, token=False)
        monkeypatch.setattr(backbones, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(file_download.time, "sleep", lambda _: None)
        yield server


def test_find_weights__interrupted_download_names_its_cause_and_can_be_repeated(hub):
    hub.body = b""
    with pytest.raises(WsmialError, match=r"could not be downloaded \(peer closed connection"):
        backbones.find_weights("resnet34", None)
    hub.body = CONTENT
    assert Path(backbones.find_weights("resnet34", None)).read_bytes() == CONTENT


def test_backbone__damaged_download_names_the_file_whose_removal_repeats_the_download(hub):
    hub.body = CONTENT
    with pytest.raises(WsmialError, match="is damaged") as error_info:
        backbones.Resnet34(None)
    Path(str(error_info.value).partition(" is damaged")[0]).unlink()
    hub.body = CONTENT.upper()
    assert Path(backbones.find_weights("resnet34", None)).read_bytes() == CONTENT.upper()
