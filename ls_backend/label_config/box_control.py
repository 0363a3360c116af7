"""Selection of the control and the labels whose shapes are tooth marks."""

from collections.abc import Sequence
from dataclasses import dataclass

from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.parser import Control, Option
from ls_backend.label_config.question import mentions_teeth


@dataclass(frozen=True)
class BoxControl:
    """The control with which annotators draw boxes around tooth marks.

    Attributes:
        name: The name of the RectangleLabels or Labels tag.
        label: The label of prefilled boxes.
        extra_labels: Its other labels that mean a tooth mark, such as further grades.
        rectangle_name: The name of the Rectangle tag, if `name` is a separate Labels tag.
        required_questions: The per-region controls that need a value for each box before Submit.
    """

    name: str
    label: Option
    extra_labels: tuple[Option, ...] = ()
    rectangle_name: str | None = None
    required_questions: tuple[str, ...] = ()

    @property
    def labels(self) -> tuple[Option, ...]:
        """All labels that mean a tooth mark."""
        return (self.label, *self.extra_labels)


def select_box_label_controls(controls: Sequence[Control]) -> list[Control]:
    """Select the RectangleLabels controls, then the Labels controls that have a Rectangle."""
    return [control for control in controls if control.tag == "rectanglelabels"] + [
        control
        for control in controls
        if control.tag == "labels" and _find_rectangle_name(control, controls)
    ]


def find_box_control(controls: Sequence[Control], mapping: ChoiceMapping) -> BoxControl | None:
    """Find the control for tooth mark boxes. Return None if there is none or it is ambiguous."""
    box_controls = select_box_label_controls(controls)
    pairs = [(control, label) for control in box_controls for label in control.options]
    matches = [(control, label) for control, label in pairs if _is_mark_label(label, mapping)]
    if all(label.severity for _, label in matches):
        # If the box labels are grades, every grade is a tooth mark.
        graded_controls = [control for control, _ in matches] or box_controls
        matches = [
            (control, label)
            for control, label in pairs
            if control in graded_controls and label.severity
        ]
    if not matches:
        # A config's only rectangle label is a tooth mark, whatever its name, unless the label of
        # another shape says so.
        matches = [(control, label) for control, label in pairs if control.tag == "rectanglelabels"]
        has_other_marks = any(
            is_other_mark_label(control, label, (), mapping)
            for control in controls
            if control.tag.endswith("labels")
            for label in control.options
        )
        if len(matches) != 1 or has_other_marks:
            return None
    selected = matches[0][0]
    if any(control is not selected and control.tag == selected.tag for control, _ in matches):
        return None
    label, *extra_labels = (label for control, label in matches if control is selected)
    required_questions = tuple(
        control.name for control in controls if _is_required_per_box(control, selected, label)
    )
    rectangle_name = _find_rectangle_name(selected, controls) if selected.tag == "labels" else None
    return BoxControl(selected.name, label, tuple(extra_labels), rectangle_name, required_questions)


def is_other_mark_label(
    control: Control, label: Option, box_labels: Sequence[Option], mapping: ChoiceMapping
) -> bool:
    """Return whether `label` of a control other than the box control means a tooth mark.

    Args:
        control: A control such as EllipseLabels or PolygonLabels.
        label: One of its options.
        box_labels: The box control's labels that mean a tooth mark.
        mapping: The user's explicit mapping.
    """
    mark_names = {*mapping.marked, *(name for option in box_labels for name in option.names)}
    # "Yes" and "mild" mean a mark only if their subject is known to be tooth marks.
    is_about_marks = label.names_tooth_marks or mentions_teeth(control.name)
    return bool(label.marked and is_about_marks) or not mark_names.isdisjoint(label.names)


def _is_mark_label(label: Option, mapping: ChoiceMapping) -> bool:
    is_mark_by_default = label.marked and (not label.severity or label.names_tooth_marks)
    return bool(is_mark_by_default) or any(name in mapping.marked for name in label.names)


def _find_rectangle_name(labels_control: Control, controls: Sequence[Control]) -> str | None:
    names = (
        control.name
        for control in controls
        if control.tag == "rectangle" and control.to_name == labels_control.to_name
    )
    return next(names, None)


def _is_required_per_box(control: Control, box_control: Control, label: Option) -> bool:
    """Evaluate the conditions that the editor validates on Submit, for a box with `label`."""
    attributes = control.attributes
    is_for_other_control = (
        attributes.get("visiblewhen") == "region-selected"
        and attributes.get("whentagname", box_control.name) != box_control.name
    )
    label_condition = attributes.get("whenlabelvalue")
    is_for_label = not label_condition or label_condition in label.names
    is_per_box = control.is_per_region and control.to_name == box_control.to_name
    return is_per_box and control.is_required and is_for_label and not is_for_other_control
