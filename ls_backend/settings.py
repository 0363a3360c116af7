"""The backend's settings, read from environment variables, and the paths in its home directory."""

import base64
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg

TOKEN_FIX = msg("Copy a token from Label Studio's Account & Settings into LABEL_STUDIO_API_KEY.")
_URL_PATTERN = r"^https?://\S+$"


class BackendSettings(BaseSettings):
    """All settings. A field without an alias is read from `WSMIAL_<FIELD NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix="WSMIAL_", env_ignore_empty=True, validate_by_name=True, frozen=True
    )

    studio_url: str = Field(
        "http://localhost:8080", validation_alias="LABEL_STUDIO_URL", pattern=_URL_PATTERN
    )
    studio_token: SecretStr | None = Field(None, validation_alias="LABEL_STUDIO_API_KEY")
    studio_public_url: str | None = Field(None, pattern=_URL_PATTERN)
    studio_invite_url: str | None = Field(None, pattern=_URL_PATTERN)
    home: Path = user_data_path("wsmial", appauthor=False)
    weights: Path | None = None
    preset: Literal["default", "paper"] = "default"
    username: str = "wsmial"
    password: SecretStr | None = None
    audit: bool = True
    deep: bool = True
    """Whether `wsmial doctor` also checks the weights that deep training needs."""
    poll_seconds: float = Field(30, gt=0)
    ranking_length: int = Field(10, ge=1, le=2000)

    @property
    def browser_url(self) -> str:
        """The base URL of Label Studio as users open it in a browser."""
        return (self.studio_public_url or self.studio_url).rstrip("/")

    @property
    def credentials(self) -> tuple[str, str] | None:
        """The backend's Basic authentication username and password, if a password is set."""
        return (self.username, self.password.get_secret_value()) if self.password else None

    @property
    def authorization(self) -> str | None:
        """The Authorization header that requests to the backend must carry."""
        credentials = self.credentials
        return credentials and "Basic " + base64.b64encode(":".join(credentials).encode()).decode()

    @property
    def lock_file(self) -> Path:
        """The file that a running backend locks."""
        return self.ensure_home_directory() / "backend.lock"

    @property
    def login_file(self) -> Path:
        """The file with the credentials of the Label Studio that `wsmial up` runs."""
        return self.ensure_home_directory() / "login.json"

    @property
    def page_link_file(self) -> Path:
        """The file with the token and the link of the status page."""
        return self.ensure_home_directory() / "status-page.json"

    @property
    def studio_directory(self) -> Path:
        """The data directory of the Label Studio that `wsmial up` runs."""
        return self.ensure_home_directory() / "label-studio"

    def build_invite_link(self, signup_path: str) -> str:
        """Build the absolute URL for the sign-up path that Label Studio's API returns."""
        return (self.studio_invite_url or self.browser_url).rstrip("/") + signup_path

    def get_token(self) -> str:
        """Return the Label Studio API token.

        Raises:
            WsmialError: The token is missing, or is not valid in an HTTP header.
        """
        token = self.studio_token.get_secret_value().strip() if self.studio_token else ""
        if not (token and token.isascii() and token.isprintable()):
            raise WsmialError(
                msg("LABEL_STUDIO_API_KEY is not set to a token. {token_fix}", token_fix=TOKEN_FIX)
            )
        return token

    def ensure_home_directory(self) -> Path:
        """Create the home directory with mode 0700 if it is missing; return its absolute path."""
        home = self.home.expanduser().absolute()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return home


def load_settings() -> BackendSettings:
    """Read the settings from the environment.

    Raises:
        WsmialError: An environment variable has an invalid value.
    """
    try:
        return BackendSettings()
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0]).upper()
        name = name if name.startswith("LABEL_STUDIO") else f"WSMIAL_{name}"
        reason = first_error["msg"]
        if first_error["type"] == "string_pattern_mismatch":
            reason = msg("It should be an address such as http://localhost:8080")
        raise WsmialError(
            msg("The setting {name} is not valid. {reason}.", name=name, reason=reason)
        ) from None
