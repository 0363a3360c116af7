"""`install-studio`. The tests that need Label Studio run on the installation that it makes."""

from ls_backend.cli.install import _replace_incompatible_pins
from tests.support.cli import run_cli


def test_replace_incompatible_pins__changes_only_outdated_pins_and_extras():
    requirements = [
        "Django (>=5.2.16,<5.3.0)",
        "django-environ (==0.10.0)",
        "pyarrow (>=24.0.0,<25.0.0)",
        "psycopg[binary] (>=3.2.0)",
        'uwsgitop (==0.12) ; extra == "uwsgi"',
    ]
    expected = ["Django<5.3.0,>=5.2.16", "django-environ>=0.12", "psycopg[binary]>=3.2.0"]
    assert _replace_incompatible_pins(requirements) == expected


def test_install_studio__without_an_index_reports_pip_error_and_fix(tmp_path, capfd):
    environment = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "WSMIAL_HOME": tmp_path}
    result = run_cli("install-studio", environment=environment, check=False)
    assert result.exit_code == 1
    assert "No matching distribution" in capfd.readouterr().err
    assert "Check the connection" in result.stderr
