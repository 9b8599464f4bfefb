"""Find which configuration fits which card, by running each for a few steps.

{NAME} in the command or in --env stands for each value of NAME. The command
really runs, in a fresh process each time, so its side effects happen. With
--simulate it needs no GPU, and what it writes or publishes is held back.
"""

import argparse
import os
import signal
from collections.abc import Sequence
from dataclasses import replace

from tuiwatch.analysis.gpu_room import visible
from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_output, parse_before_command, parse_count, parse_seconds, parse_size_option
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.collect.collector import Collector
from tuiwatch.commands.fit import configs
from tuiwatch.commands.fit.output import fit_document, fit_markdown, fit_text
from tuiwatch.commands.fit.results import Card, FitResult, TrialConfig
from tuiwatch.commands.fit.simulated import SimulatedRunner, simulated_cards
from tuiwatch.commands.fit.trials import FitRequest, TrialRunner
from tuiwatch.commands.fit.verdicts import TrialSearch
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.frame import Frame
from tuiwatch.simulator.cards import CARDS, named_card
from tuiwatch.simulator.trial import MOST_GPUS
from tuiwatch.units import GIB, MIB, named_gpus

EXAMPLES = """\
  tuiwatch fit --simulate --cards 24GiB,h100 -- python train.py
  tuiwatch fit --set batch=32,64 --cards 4GiB,8GiB -- train.py --batch {batch}
  tuiwatch fit --largest batch --cards 24GiB -- train.py --batch {batch}
  tuiwatch fit --configs sizes.toml --env WIDTH={width} -- torchrun train.py"""

_DEFAULT_TIMEOUT_S = 600.0
_SHARED_RESERVE_BYTES = GIB


def fit(request: FitRequest) -> FitResult:
    template, tried, start = _what_to_try(request)
    key = request.largest
    runner: TrialRunner
    if is_simulated := request.simulated_gpus > 0:
        cards = simulated_cards(request.cards)
        runner = SimulatedRunner(request, template, cards)
    else:
        frame, cards, reserve_bytes = _inspect_machine(request, template)
        runner = TrialRunner(request, template, frame.gpus, reserve_bytes)
    for config in tried:  # A command that cannot start is refused before any runs.
        runner.launch(configs.with_values(config, {key: str(start)}) if key else config)
    how = "runs the command on a simulated GPU" if is_simulated else "really runs the command"
    effects = (
        "and holds back its side effects" if is_simulated and not request.side_effects else "so its side effects happen"
    )
    say(f"Each trial {how}, {effects}. Logs: {runner.logs}")
    search, interrupted = TrialSearch(runner.run, cards, own_card=not request.cards), False
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        for place, config in enumerate(tried, 1):
            runner.place = f"{place}/{len(tried)}"
            if not key:
                search.measure(config, explains=is_simulated and len(tried) == 1)
            for card in cards if key else ():
                search.search(config, key, start, card)
    except KeyboardInterrupt:
        interrupted = True
    return FitResult(cards, tuple(search.trials), tuple(search.searches), interrupted, is_simulated)


def _what_to_try(request: FitRequest) -> tuple[configs.Template, list[TrialConfig], int]:
    try:
        template = configs.parse_template(request.command, request.variables)
        sets = configs.parse_sets(request.sets)
        starts = sets.pop(request.largest, ["1"])
        if not all(each.isdecimal() and 0 < int(each) < 1 << 24 for each in starts):
            raise ValueError(f"--largest {request.largest} needs a whole number above 0 to start from")
        named = configs.read_configs(request.configs_path) if request.configs_path else []
        named = [replace(each, values={k: v for k, v in each.values.items() if k != request.largest}) for each in named]
        tried = configs.combine(named, sets)
        configs.check_placeholders(template, tried, request.largest)
    except ValueError as error:
        raise UserError(f"{error}.") from None
    return template, tried, min(map(int, starts))


def _inspect_machine(request: FitRequest, template: configs.Template) -> tuple[Frame, tuple[Card, ...], int]:
    with Collector(counters=False) as collector:
        frame = collector.first_sample(say)
    frame.driver.require_answer()
    mask = template.variables.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    devices = visible(frame.gpus, None if mask and "{" in mask else mask)
    if not devices:
        why = "CUDA_VISIBLE_DEVICES names none." if frame.gpus else frame.driver.error or ""
        raise UserError(
            f"fit needs a GPU to measure on. {why}\nWithout one, add --simulate, or use tuiwatch plan MODEL --train.",
            FAILED,
        )
    indices = {gpu.index for gpu in frame.gpus if gpu in devices}
    others = [(process, use) for process in frame.processes for use in process.gpus if use.index in indices]
    if (computing := [pair for pair in others if pair[1].computes]) and not request.force:
        (process, _), busy = computing[0], {use.index for _, use in computing}
        free = ",".join(map(str, sorted(indices - busy)))
        advice = f"Choose free ones with CUDA_VISIBLE_DEVICES={free}, or pass" if free else "Wait, or pass"
        who = f"PID {process.pid}" + (f" of {process.user}" if process.user else "")
        who += " and others" if len({each.pid for each, _ in computing}) > 1 else ""
        verb, them = ("is", "it") if len(busy) == 1 else ("are", "them")
        raise UserError(
            f"{named_gpus(busy)} {verb} in use, by {who}, and a trial may fill {them}. {advice} --force.", FAILED
        )
    is_shared = others or any((device.memory_used_bytes or 0) > GIB // 8 for device in devices)
    reserve_bytes = (
        request.reserve_bytes if request.reserve_bytes is not None else _SHARED_RESERVE_BYTES if is_shared else 0
    )
    total_bytes = devices[0].memory_total_bytes or 0
    return frame, request.cards or (Card(f"{total_bytes / GIB:.3g}GiB", total_bytes),), reserve_bytes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    add = parser.add_argument
    add("--set", metavar="NAME=A,B", action="append", default=[], help="values for {NAME}; every combination is tried")
    add("--configs", metavar="FILE", help="named configurations, in TOML or JSON")
    add("--env", metavar="NAME=TEXT", action="append", default=[], help="an environment variable; may contain {NAME}")
    add("--cards", metavar="SIZES", type=_cards, help="sizes or names, such as 24GiB,h100 (default: the GPU in use)")
    add("--simulate", action="store_true", help="run on a simulated GPU (--cards is then 24GiB,80GiB by default)")
    add("--gpus", metavar="N", type=parse_count, help="with --simulate, how many GPUs the command sees (default: 1)")
    add("--side-effects", action="store_true", help="with --simulate, let the command write files and publish")
    add("--largest", metavar="NAME", help="find the largest whole number for {NAME} that fits")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--steps", metavar="N", type=parse_count, default=3, help="optimizer steps per trial (default: 3)")
    either("--whole", action="store_true", help="let the command finish, for inference or a late evaluation")
    for option, metavar, parse_value, purpose in (
        ("--timeout", "S", parse_seconds, "end a trial after S seconds (default: 600; none with --whole)"),
        ("--reserve", "SIZE", parse_size_option, "leave this much free (default: 1GiB on a GPU that others use)"),
        ("--overhead", "SIZE", parse_size_option, "driver and CUDA overhead on --cards (default: as measured)"),
    ):
        add(option, metavar=metavar, type=parse_value, help=purpose)
    add("--force", action="store_true", help="run even on a GPU that someone is computing on")
    add("--logs", metavar="DIR", help="where the trials' output goes (default: a new temporary folder)")
    add_output(parser, "markdown")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    arguments = parse_before_command(parser, words)
    if (arguments.gpus or arguments.side_effects) and not arguments.simulate:
        parser.error("--gpus and --side-effects are for --simulate")
    if (arguments.gpus or 0) > MOST_GPUS:
        parser.error(f"a simulated machine has at most {MOST_GPUS} GPUs")
    if arguments.simulate and not arguments.cards:
        arguments.cards = _cards("24GiB,80GiB")
    if arguments.overhead is not None and not arguments.cards:
        parser.error("--overhead describes the cards of --cards, so it needs that too")
    if arguments.overhead is not None and arguments.overhead >= min(card.total_bytes for card in arguments.cards):
        parser.error("--overhead leaves nothing of the smallest card")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    request = FitRequest(
        arguments.command,
        arguments.env,
        arguments.set,
        arguments.configs,
        arguments.largest or "",
        arguments.cards or (),
        0 if arguments.whole else arguments.steps,
        arguments.timeout or (None if arguments.whole else _DEFAULT_TIMEOUT_S),
        arguments.reserve,
        arguments.overhead,
        arguments.force,
        arguments.logs,
        (arguments.gpus or 1) * arguments.simulate,
        arguments.side_effects,
    )
    result = fit(request)
    if arguments.json:
        text = json_text(fit_document(result))
    else:
        text = fit_markdown(result) if arguments.markdown else fit_text(result, arguments.width, needs_ascii(arguments))
    try:
        emit(text, arguments.output)
    except UserError:
        if arguments.output not in (None, "-"):
            emit(text)  # The trials may have taken hours, so their result must not be lost.
        raise
    if result.interrupted:
        return 128 + signal.SIGINT
    return FAILED if all(trial.status == "failed" for trial in result.trials) else 0


def _cards(text: str) -> tuple[Card, ...]:
    cards = {name: _card(name) for name in map(str.strip, text.split(","))}
    if not all(card.total_bytes for card in cards.values()):
        raise argparse.ArgumentTypeError("a card of size 0 holds nothing")
    return tuple(cards.values())


def _card(name: str) -> Card:
    if model := named_card(name):
        return Card(name, model.total_mib * MIB, model)
    if name[:1].isalpha():
        raise argparse.ArgumentTypeError(
            f"no card is named {name[:40]!r}. Give its size, or one of: {', '.join(CARDS)}"
        )
    return Card(name, parse_size_option(name))
