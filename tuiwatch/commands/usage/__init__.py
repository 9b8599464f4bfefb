"""`report --by user` adds up each user's GPU-hours from recordings. `report` uses only the names in this file."""

import argparse

from tuiwatch.cli.console import say
from tuiwatch.cli.output import json_text, needs_ascii
from tuiwatch.commands.usage.output import gap_words, usage_csv, usage_document, usage_text
from tuiwatch.commands.usage.totals import usage_by_user
from tuiwatch.errors import UserError

EXAMPLE = "  tuiwatch report DIR --by user --since 7d   who used the GPUs this week"
OUTPUT_FORMS = ("csv",)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", choices=["user"], help="each user's GPU-hours, idle share and most GPU mem")


def is_asked_for(arguments: argparse.Namespace) -> bool:
    """Tell whether `--by` was given, and refuse `--csv`, which means nothing without it."""
    if arguments.csv and not arguments.by:
        raise UserError("--csv needs --by user.")
    return bool(arguments.by)


def report(arguments: argparse.Namespace) -> str:
    if not arguments.source:
        raise UserError("--by user needs a recording's directory. Make one with: tuiwatch record DIR")
    if arguments.pid:
        raise UserError("--pid reports one job, and cannot go with --by user.")
    usage = usage_by_user(arguments.source, arguments.since, arguments.until, frozenset(arguments.gpu))
    if arguments.json:
        return json_text(usage_document(usage))
    if not arguments.csv:
        return usage_text(usage, arguments.width, needs_ascii(arguments))
    for gap in usage.gaps:
        say(f"tuiwatch: {gap_words(gap)}.")
    return usage_csv(usage)
