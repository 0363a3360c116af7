"""A project's options, stored beside the choice mapping in the backend record's extra params."""

import json
from collections.abc import Callable
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from ls_backend.label_config.mapping import ChoiceMapping, parse_extra_params
from ls_backend.label_config.parser import ConfigError
from ls_backend.studio.records import BackendRecord
from wsmial_core.messages import msg


class ProjectOptions(BaseModel, frozen=True):
    """The options that a manager sets for one project."""

    max_wrong: float | None = Field(None, ge=0, le=100)
    """The target for wrong rows in percent of the table, or None for the default."""
    second_reading: bool = False

    @classmethod
    def from_backend(cls, backend: BackendRecord | None) -> Self:
        """Parse the options in a backend record. Without a record, return the defaults."""
        try:
            return cls.model_validate(parse_extra_params(backend and backend.extra_params))
        except ValidationError:
            raise ConfigError(
                msg(
                    "On Label Studio's Model page, the extra params are not valid: max_wrong is a "
                    "number from 0 to 100, and second_reading is true or false. Correct them there."
                )
            ) from None


def update_project_options(
    backend: BackendRecord | None, notify: Callable[[str], None], **values: object
) -> ProjectOptions:
    """Return the options in a backend record, updated with the `values` that are not None.

    Args:
        backend: The record, or None for the defaults.
        notify: Receives a message for each stored value that is invalid and that `values` does
            not replace. That option is reset to its default.
        **values: New values by field name.
    """
    changes = {name: value for name, value in values.items() if value is not None}
    params = dict(parse_extra_params(backend and backend.extra_params))
    try:
        ProjectOptions.model_validate(params)
    except ValidationError as error:
        for name in (str(details["loc"][0]) for details in error.errors()):
            invalid_value = params.pop(name)
            if name not in changes:
                notify(
                    msg(
                        "The stored value {value} of {name} is invalid, and was reset to the "
                        "default.",
                        name=name,
                        value=json.dumps(invalid_value, ensure_ascii=False),
                    )
                )
    return ProjectOptions.model_validate(params | changes)


def serialize_extra_params(mapping: ChoiceMapping, options: ProjectOptions) -> str:
    """Serialize both as one JSON string, since the Model page displays only strings."""
    params = json.loads(mapping.to_json()) | options.model_dump(exclude_defaults=True)
    return json.dumps(params, ensure_ascii=False)
