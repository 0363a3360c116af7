"""The default label config, instructions, title and description, in each language.

A project's texts are recognized by comparison with these, so that upgrades and language switches
never overwrite what a user wrote. Changing a text here therefore needs an entry in `migrations`.
"""

import hashlib
import re
from collections.abc import Mapping
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path

from ls_backend.i18n import LANGUAGES, Language
from ls_backend.migrations import (
    INCORRECT_SCORE_NOTE,
    LEGACY_CONFIG_FINGERPRINTS,
    LEGACY_INSTRUCTION_LANGUAGES,
    LEGACY_SCORE_NOTES,
)
from ls_backend.studio.records import SCORE_NOTE, Project
from wsmial_core.messages import join_list, msg

_CONFIG_FILE_NAME = "label_config.xml"
_HELP_TEXT = msg(
    "Press {keys} or 4 only if the ticked answer is missing or wrong, then Ctrl+Enter. "
    "Can't tell? Skip. Boxes are optional."
)
_REQUIRED_TEXT = msg("Choose an answer first: press {keys} or 4. If you can't tell, click Skip.")
_BINARY_HEADER = msg("Is this tongue tooth-marked?")
_GRADED_HEADER = msg("How tooth-marked is this tongue?")
# Choices by hotkey.
_BINARY_CHOICES = {"1": msg("Tooth-marked"), "2": msg("Not tooth-marked")}
_GRADED_CHOICES = {"0": msg("None"), "1": msg("Mild"), "2": msg("Severe")}
_UNUSABLE_CHOICE = msg("Unusable photo")
_BOX_LABEL = msg("Tooth mark")
_OPTION_PATTERN = re.compile(
    r'<(?:Choice|Label)\s+value="(?P<value>[^"]*)"(?: alias="([^"]*)")?[^>]*hotkey="(?P<hotkey>\d)"'
)
_MAX_TITLE_LENGTH = 50
_TITLE = msg("Tooth marks")
_DIRECTORY_TITLE = msg("Tooth marks: {directory}")
_DESCRIPTION = msg("Is the tongue tooth-marked? Open the project, and click Label All Tasks.")


def build_default_config(language: str = "en", grades: bool = False) -> str:
    """Build the XML of the default label config from label_config.xml.

    Args:
        language: A key of `LANGUAGES`.
        grades: Whether to ask for None, Mild or Severe instead of a yes/no answer.
    """
    packaged_path = files("ls_backend") / _CONFIG_FILE_NAME
    # The wheel has a copy inside the package; a checkout has the file only in the repository root.
    checkout_path = Path(__file__).parents[2] / _CONFIG_FILE_NAME
    xml = (packaged_path if packaged_path.is_file() else checkout_path).read_text(encoding="utf-8")
    choices = _get_choices(grades)
    choice_tags = "".join(
        f'      <Choice value="{choice}" hotkey="{hotkey}"/>\n'
        for hotkey, choice in choices.items()
    )
    xml = re.sub(r"( *<Choice .*ooth-marked.*\n)+", choice_tags, xml)
    replacements: dict[str, str] = {
        text: text for text in (*choices.values(), _UNUSABLE_CHOICE, _BOX_LABEL)
    }
    replacements[_BINARY_HEADER] = _GRADED_HEADER if grades else _BINARY_HEADER
    for text in (_HELP_TEXT, _REQUIRED_TEXT):
        source_text = text.with_values(keys=join_list(_BINARY_CHOICES))
        replacements[source_text] = text.with_values(keys=join_list(choices))
    for english_text, message in replacements.items():
        xml = xml.replace(f'"{english_text}"', f'"{_translate_to_markup(message, language)}"')
    return xml


def is_default_config(xml: str) -> bool:
    """Return whether `xml` is an unedited default config of this release or an earlier one."""
    return _compute_fingerprint(xml) in LEGACY_CONFIG_FINGERPRINTS | _get_current_fingerprints()


def upgrade_default_config(xml: str, language: str) -> str:
    """Build the current default config in `language`, compatible with the default config `xml`.

    Label Studio stores an option's alias if it has one. Each previously stored value becomes the
    alias, so existing annotations, drafts and predictions stay valid without being rewritten.
    """
    stored_values = {
        hotkey: alias or value for value, alias, hotkey in _OPTION_PATTERN.findall(xml)
    }

    def add_alias(match: re.Match[str]) -> str:
        stored_value = stored_values.get(match["hotkey"], match["value"])
        if stored_value == match["value"]:
            return match[0]
        attribute = f'value="{match["value"]}"'
        return match[0].replace(attribute, f'{attribute} alias="{stored_value}"')

    return _OPTION_PATTERN.sub(add_alias, build_default_config(language, _has_grades(xml)))


def build_instructions(xml: str, language: str) -> str:
    """Build the HTML that Label Studio's Instructions button displays.

    Hotkeys are named only if `xml` is a default config, since a custom one may use others.
    """
    is_default, has_grades = is_default_config(xml), _has_grades(xml)
    hotkey_list = join_list(
        msg("{key} for “{answer}”", key=hotkey, answer=choice)
        for hotkey, choice in {**_get_choices(has_grades), "4": _UNUSABLE_CHOICE}.items()
    )
    sections: dict[str, list[str | None]] = {
        msg("Answering"): [
            msg("Press {keys}.", keys=hotkey_list)
            if is_default
            else msg("Click an answer, or press the key that is shown beside it."),
            msg(
                "Ctrl+Enter (Cmd+Enter on a Mac) submits. If the ticked answer is right, just "
                "submit: its key would clear it."
            ),
            msg("If the photo is good but you can't tell, click Skip. It goes to a colleague."),
            msg(
                "If it is blurred or dark, or the tongue's edge is hidden, press 4 and submit. It "
                "gets no label."
            )
            if is_default
            else None,
            msg(
                "To correct your answer, open the photo in the project's list, and first click the "
                "tab with your name above it: a colleague's tab may be open. Then change the "
                "answer, and click Update."
            ),
            msg(
                "If no tab has your name, click + beside the tabs, answer, and click Submit. Do "
                "not change a colleague's answer."
            ),
        ],
        msg("What counts as a tooth mark"): [
            msg(
                "A dent that the teeth have pressed into the edge of the tongue. Several make the "
                "edge wavy."
            ),
            msg("Cracks, ulcers, peeled coating, shadows and reflections are not tooth marks."),
            msg(
                "Mild marks are few and shallow. Severe ones are deep, or run along most of the "
                "edge."
            )
            if is_default and has_grades
            else None,
            msg("Where your project has agreed on its own criteria, follow those."),
        ],
        msg("Why some photos come empty"): [
            msg(
                "At the start there is no model. Answers are pre-filled once it beats guessing, "
                "usually after 30 to 60 photos."
            ),
            msg(
                "About one photo in six always comes empty, to measure the model without swaying "
                "you."
            ),
            msg(
                "You get the photos that the model is least sure of, so a pre-filled answer is "
                "often wrong."
            ),
        ],
        msg("Boxes are optional"): [
            msg("To draw one, press 3 and drag.")
            if is_default
            else msg("To draw one, click its label and drag."),
            msg(
                "To move or resize one, click it, then drag it or a corner. To delete it, click "
                "it and press Backspace."
            ),
            msg("If the tongue has no marks, you can leave the boxes: your answer wins."),
        ],
        msg("The scores in the project's list"): [SCORE_NOTE],
    }
    # Label Studio's style sheet resets headings and lists, so <b> and <br> replace them.
    blocks = []
    for heading, items in sections.items():
        lines = [f"<b>{_translate_to_markup(heading, language)}</b>"]
        lines += [f"• {_translate_to_markup(item, language)}" for item in items if item]
        blocks.append("<br>\n".join(lines))
    return "<br><br>\n".join(blocks)


def build_project_texts(
    directory_name: str, marker: str, xml: str, language: str
) -> dict[str, str]:
    """Build a new project's title, description and instructions, by their API field names.

    Args:
        directory_name: The name of the photo directory, for the title. It may be empty.
        marker: The tag in the description by which `wsmial setup` finds the project again.
        xml: The project's label config.
        language: A key of `LANGUAGES`.
    """
    translate = Language(language).translate
    title = _DIRECTORY_TITLE.with_values(directory=directory_name) if directory_name else _TITLE
    return {
        "title": translate(title)[:_MAX_TITLE_LENGTH],
        "description": f"{translate(_DESCRIPTION)} {marker}",
        "expert_instruction": build_instructions(xml, language),
    }


def compute_text_updates(project: Project, language: str | None = None) -> dict[str, str]:
    """Compute the updates to a project's default texts. Texts that a user wrote are preserved.

    Args:
        project: The project as it is stored.
        language: The language to switch to. If None, the texts are updated only if an earlier
            release wrote them, and they keep their language.

    Returns:
        The new values of the fields that change, by their API field names.
    """
    xml, instructions = project.label_config, project.expert_instruction or ""
    description = project.description or ""
    has_legacy_texts = (
        _compute_fingerprint(xml) in LEGACY_CONFIG_FINGERPRINTS
        or instructions in LEGACY_SCORE_NOTES
        or INCORRECT_SCORE_NOTE in description + instructions
    )
    instruction_language = LEGACY_INSTRUCTION_LANGUAGES.get(_compute_fingerprint(instructions))
    if not (language or has_legacy_texts):
        if instruction_language is None:
            return {}
        return {"expert_instruction": build_instructions(xml, instruction_language)}
    language = language or ("zh" if re.search("[\u4e00-\u9fff]", xml) else "en")
    translate, texts = Language(language).translate, dict[str, str]()
    if is_default_config(xml):
        texts["label_config"] = upgrade_default_config(xml, language)
    has_default_instructions = instruction_language or _are_default_instructions(instructions)
    texts["expert_instruction"] = (
        build_instructions(xml, language)
        if has_default_instructions
        else instructions.replace(INCORRECT_SCORE_NOTE, translate(SCORE_NOTE))
    )
    current_descriptions = (Language(code).translate(_DESCRIPTION) for code in LANGUAGES)
    for default_description in (*LEGACY_SCORE_NOTES, *current_descriptions):
        description = description.replace(default_description, translate(_DESCRIPTION))
    texts["description"] = description
    if has_default_instructions or "[wsmial " in description:
        texts["title"] = _translate_title(project.title, language)
    return {name: text for name, text in texts.items() if text != (getattr(project, name) or "")}


def _get_choices(grades: bool) -> Mapping[str, str]:
    return _GRADED_CHOICES if grades else _BINARY_CHOICES


def _has_grades(default_xml: str) -> bool:
    return 'hotkey="0"' in default_xml


def _translate_to_markup(message: str, language: str) -> str:
    return escape(Language(language).translate(message), quote=False)


@cache
def _get_current_fingerprints() -> frozenset[str]:
    configs = (build_default_config(code, grades) for code in LANGUAGES for grades in (False, True))
    return frozenset(map(_compute_fingerprint, configs))


def _compute_fingerprint(markup: str) -> str:
    """Hash XML or HTML, ignoring whitespace and the aliases that `upgrade_default_config` adds."""
    values = (*_BINARY_CHOICES.values(), *_GRADED_CHOICES.values(), _UNUSABLE_CHOICE, _BOX_LABEL)
    for alias in {Language(code).translate(value) for code in LANGUAGES for value in values}:
        markup = markup.replace(f' alias="{alias}"', "")
    return hashlib.sha256("".join(markup.split()).encode()).hexdigest()[:12]


def _are_default_instructions(instructions: str) -> bool:
    configs = "", build_default_config(), build_default_config(grades=True)
    defaults = (build_instructions(xml, code).split() for xml in configs for code in LANGUAGES)
    return instructions in LEGACY_SCORE_NOTES or instructions.split() in defaults


def _translate_title(title: str, language: str) -> str:
    """Translate a default title from any language. Return a custom title unchanged."""
    translate = Language(language).translate
    for source_language in map(Language, LANGUAGES):
        if title == source_language.translate(_TITLE):
            return translate(_TITLE)
        prefix = source_language.translate(_DIRECTORY_TITLE.with_values(directory=""))
        if title.startswith(prefix):
            message = _DIRECTORY_TITLE.with_values(directory=title.removeprefix(prefix))
            return translate(message)[:_MAX_TITLE_LENGTH]
    return title
