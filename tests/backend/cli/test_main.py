"""The command group: error reporting, language selection and import cost."""

import subprocess
import sys

import pytest

from ls_backend.cli import main
from ls_backend.i18n import get_terminal_language
from tests.support.cli import build_environment, run_cli

CHINESE_SYSTEM = {"LANGUAGE": "", "LC_ALL": "", "LC_MESSAGES": "zh_CN.UTF-8"}


def list_imported_modules(script, home):
    """Run `script` in a new interpreter, and return the names of the modules that it imported."""
    command = [sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"]
    environment = build_environment({"WSMIAL_HOME": home})
    output = subprocess.check_output(command, env=environment, text=True)
    return set(output.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "environment", "expected_message"),
    [
        (["serve"], {}, "LABEL_STUDIO_API_KEY"),
        (["status"], {"WSMIAL_POLL_SECONDS": "soon"}, "WSMIAL_POLL_SECONDS"),
        (["status"], {"LABEL_STUDIO_URL": "localhost:8080"}, "such as http://"),
        (["export"], {"LABEL_STUDIO_API_KEY": "t"}, "--project"),
        (["setup"], {"LABEL_STUDIO_API_KEY": "t"}, "--backend-url"),
    ],
)
def test_main__user_error_names_the_fix(arguments, environment, expected_message, tmp_path):
    result = run_cli(*arguments, environment={"WSMIAL_HOME": tmp_path, **environment}, check=False)
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: ")
    assert expected_message in result.stderr


def test_main__os_error_is_reported_without_a_traceback(tmp_path):
    (regular_file := tmp_path / "file").touch()
    result = run_cli("status", environment={"WSMIAL_HOME": regular_file / "home"}, check=False)
    assert result.exit_code == 1
    assert "Check the path and the free space." in result.stderr


def test_main__language_option_overrides_the_system_language(tmp_path):
    environment = {"WSMIAL_HOME": tmp_path, **CHINESE_SYSTEM}
    assert "模型服务未运行" in run_cli("status", environment=environment).stdout
    assert "is not running" in run_cli("status", "--language", "en", environment=environment).stdout


def test_main__language_applies_to_errors_and_only_to_one_invocation(tmp_path):
    environment = {"WSMIAL_HOME": tmp_path}
    result = run_cli(
        "status", "--language", "zh", "--project", 3, environment=environment, check=False
    )
    assert result.stderr.startswith("错误：项目 3 未连接")
    assert get_terminal_language().code == "en"
    result = run_cli("predict", tmp_path, "--model", tmp_path, environment=environment, check=False)
    assert result.stderr.startswith("Error: ")


def test_main__help_imports_no_large_dependency(tmp_path):
    script = (
        "from ls_backend.cli import main\n"
        "for arguments in [[], *([name] for name in main.commands)]:\n"
        "    main([*arguments, '--help'], standalone_mode=False)"
    )
    large_dependencies = {"torch", "numpy", "pydantic", "httpx", "fastapi", "label_studio_sdk"}
    assert list_imported_modules(script, tmp_path) & large_dependencies == set()


def test_main__status_and_web_app_do_not_import_torch(tmp_path):
    script = (
        "import ls_backend.web.app, ls_backend.web.server\n"
        "from ls_backend.cli import main\n"
        "main(['status'], standalone_mode=False)"
    )
    modules = list_imported_modules(script, tmp_path)
    assert "ls_backend.project.status" in modules
    assert "torch" not in modules


@pytest.mark.parametrize("name", sorted(main.commands))
def test_main__command_has_help(name):
    assert f"{name} [OPTIONS]" in run_cli(name, "-h", environment={}).stdout
