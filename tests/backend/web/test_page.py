"""The text of the status page."""

import re
from dataclasses import replace

import pytest

from ls_backend.i18n import LANGUAGES, Language
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.parser import ConfigError
from ls_backend.label_config.schema import parse_schema
from ls_backend.project.statistics import compute_counts, compute_quality
from ls_backend.project.status import Status
from ls_backend.web.page import render_page
from tests.support.forms import make_choices, make_config
from tests.support.snapshots import make_snapshot, make_task
from tests.support.translation import find_english_phrases
from wsmial_core.round import Round


@pytest.mark.parametrize("code", LANGUAGES)
def test_render_page__describes_fixes_without_commands(code):
    with pytest.raises(ConfigError, match=r'`wsmial setup.*\{"marked": \[') as error_info:
        parse_schema(make_config(make_choices("q", "<b>甲", "乙")))
    config = build_default_config().replace("</Choices>", '<Choice value="再看"/></Choices>')
    snapshot = make_snapshot([make_task(1, True), make_task(2, False)])
    fields = compute_counts(replace(snapshot, schema=parse_schema(config)), annotator_names={})
    fields |= compute_quality(snapshot, Round(None, []), curve=[], suspected_errors={})
    status = Status(title="t", error=str(error_info.value), **fields)
    assert "`wsmial export`" in status.to_public_json()["advice"]

    html = render_page([status], Language(code, web=True)).partition("<main>")[2]
    assert html.count("Labeling Interface") == 2
    assert "再看" in html
    assert "&lt;b&gt;甲" in html
    assert not re.search(r"[`\[{]|--marked|wsmial export", html)
    assert bool(find_english_phrases(html.replace("wsmial doctor", ""))) == (code == "en")
