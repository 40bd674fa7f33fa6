"""The command line."""

from hepunfold.cli.commands import main

__all__ = ["main"]
