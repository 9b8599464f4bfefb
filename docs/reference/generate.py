"""Writes what the code already knows into the reference: options, keys, metrics, columns, settings and cards.

    python docs/reference/generate.py [--check]

Each part replaces what stands between `<!-- generated: NAME -->` and `<!-- end -->`.
With --check, nothing is written, and the exit status is 1 if a page is out of date.
"""

import argparse
import re
import sys
from pathlib import Path

from tuiwatch.cli.main import COMMANDS, parser_for
from tuiwatch.cli.settings_file import SETTINGS
from tuiwatch.commands.export.prometheus import HELP
from tuiwatch.commands.monitor.keymap import help_sections
from tuiwatch.commands.snapshot.columns import GPUS, PROCESSES
from tuiwatch.simulator.cards import CARDS


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def plain(text):
    """Keep Markdown from reading anything into a help text."""
    return re.sub(r"([*<\[\\`])", r"\\\1", text)


def option(action):
    value = action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper()
    value = f"[{value}]" if action.nargs in ("?", "*") else value
    # Python 3.10 adds the default to the help of a switch.
    text = (action.help or "").removesuffix(" (default: %(default)s)" * (action.nargs == 0))
    meaning = text % vars(action)
    return f"`{' '.join([', '.join(action.option_strings), value * (action.nargs != 0)]).strip()}`", plain(meaning)


def command(name):
    parser, module = parser_for(name)
    actions = (each for group in parser._action_groups for each in group._group_actions)
    shown = [each for each in actions if each.help != argparse.SUPPRESS and each.dest != "help"]
    yield f"## {name or 'tuiwatch'}"
    yield plain(module.__doc__.strip())
    yield f"```text\n{re.sub('(?m)^  ', '', module.EXAMPLES)}\n```"
    if shown:
        yield table(["Argument", "Meaning"], map(option, shown))


def commands():
    yield table(["Command", "Does"], ([f"[`{name}`](#{name})", summary] for name, summary in COMMANDS.items()))
    for name in (None, *COMMANDS):
        yield from command(name)


def keys():
    for title, entries in help_sections():
        yield f"## {title}"
        yield table(["Key", "Does"], ([f"`{label}`", plain(meaning)] for label, meaning in entries))


def metrics():
    yield table(["Metric", "Meaning"], ([f"`tuiwatch_{name}`", meaning] for name, meaning in HELP.items()))


def csv_columns():
    for title, columns in (("Rows of GPUs", GPUS), ("Rows of processes", PROCESSES)):
        yield f"{title}: {', '.join(f'`{name}`' for name in columns.names)}."


def choices():
    # The themes are Textual's, and change with its releases.
    chosen = {key: each.choices() for key, each in SETTINGS.items() if each.choices and key != "theme"}
    yield table(["Setting", "Choices"], ([f"`{key}`", ", ".join(each)] for key, each in chosen.items()))


def cards():
    rows = (
        [
            f"`{name}`",
            card.total_mib,
            card.capability / 10,
            f"{'' if card.measured_reserved_mib else '≈'}{card.reserved_mib}",
        ]
        for name, card in CARDS.items()
    )
    yield table(["Card", "MiB", "Compute capability", "Kept by the driver, MiB"], rows)


PARTS = {each.__name__: each for each in (commands, keys, metrics, csv_columns, choices, cards)}


def with_part(marks):
    return "\n\n".join([marks[1], *PARTS[marks[2]](), "<!-- end -->"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    only_check = parser.parse_args().check
    outdated = []
    for page in sorted(Path(__file__).parent.glob("*.md")):
        old = page.read_text(encoding="utf-8")
        new = re.sub(r"(?s)(<!-- generated: (\w+) -->).*?<!-- end -->", with_part, old)
        if new != old and only_check:
            outdated.append(page.name)
        elif new != old:
            page.write_text(new, encoding="utf-8")
    sys.exit(f"Out of date: {', '.join(outdated)}. Run: make reference" if outdated else 0)


if __name__ == "__main__":
    main()
