"""The `wsmial` command group and its error handling.

The modules of this package import their dependencies lazily, so that `--help` is instant.
"""

import atexit
import gc
import io
import os
import sys
from functools import partial
from typing import Any, override

import click

from ls_backend.cli.doctor import diagnose_setup
from ls_backend.cli.install import install_studio
from ls_backend.cli.models import predict_labels, train_model
from ls_backend.cli.project import disconnect_backend, export_results, set_up_project
from ls_backend.cli.servers import run_backend, run_servers
from ls_backend.cli.simulate import run_simulation
from ls_backend.cli.status import show_status
from ls_backend.i18n import get_terminal_language, set_terminal_language, translate_for_terminal
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg


class _ErrorReportingGroup(click.Group):
    """Reports errors that the user can fix in the terminal language, without a traceback."""

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WsmialError as error:
            message = str(error)
        except BrokenPipeError:
            raise  # Click exits silently when a reader such as `head` closes the pipe.
        except OSError as error:
            message = msg("{error}. Check the path and the free space.", error=error)
        click.echo(translate_for_terminal(msg("Error: {error}", error=message)), err=True)
        raise click.exceptions.Exit(1)


@click.group(
    cls=_ErrorReportingGroup,
    commands=[
        install_studio,
        run_servers,
        run_backend,
        set_up_project,
        show_status,
        diagnose_setup,
        export_results,
        disconnect_backend,
        train_model,
        predict_labels,
        run_simulation,
    ],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="wsmial")
@click.pass_context
def main(context: click.Context) -> None:
    """Learn tooth-marked tongues from yes/no answers in Label Studio.

    A labelling aid, not a diagnostic device. New here? Run `wsmial up`.
    """
    # `--language` sets process-wide state, which must not affect a later command in this process.
    context.call_on_close(partial(set_terminal_language, get_terminal_language().code))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")
    # Busy-waiting OpenMP threads take CPU time from Label Studio, which delays annotators.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The interpreter's final collections would spend a second on the libraries' objects.
    atexit.register(gc.freeze)
    # On Windows, redirected output uses the system code page, which may not encode Chinese.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
