"""The entry point of `python -m ls_backend`."""

from ls_backend.cli import main

main(prog_name="wsmial")
