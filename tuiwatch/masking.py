"""Hides secret-looking values in commands and environments, so that no screen, snapshot or recording holds them."""

import re
from collections.abc import Iterable
from functools import lru_cache

MASK = "***"

# Patterns are compiled on first use: most command lines stop at _HINTS and need none.
_HINTS = (
    *("token", "key", "pass", "pwd", "secret", "credential", "auth", "cookie", "bearer", "://"),
    *("webhook", "--notify"),
    *("hf_", "sk-", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "_pat_", "glpat-", "xox", "akia", "asia", "aiza", "eyj"),
)
_SHAPE = (
    r"(?<![A-Za-z0-9_-])(?:hf_[A-Za-z0-9]{20,}|sk-(?=[\w-]{0,80}[A-Z0-9])[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{20,}"
    r"|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abeprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}"
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=/api/webhooks/)[\w/-]+|(?<=\.office\.com/webhookb2/)[\w@/-]+"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)|(?<=\b[Bb]earer )[\w.~+/=-]{8,}"
)
_URL_PASSWORD = r"(://[^\s/:@]*:)[^\s/]+(?=@)"
_URL = r"""(://)([^\s/]*@)?([^\s/?#"']*)((?:[^\s"']|["'](?=\w))*)"""
_NOTIFY = "--notify"
_OPTION = r"--?[A-Za-z][\w.-]*"
_ASSIGNMENT = r"""(?<![\w.-])(?:(-[\w.-]+)[ \t]+(?!--)|([\w.-]+)(?:\\?["']?=|\\?["']:[ \t]*|:[ \t]+))"""
_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
_VALUE = rf"""(?s)(?:(?:Bearer|Basic|[Tt]oken) +)?(?:{_QUOTED}|["'].*|(?:\\.|[^\s;&|"'])+)"""
_SHELL_SWITCH = r"-[a-z]*c|--wrap|--command"
_URL_USER = r"(://)[\w.~%+=-]{16,}(?=@)"
_RANDOM = r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9+]{32,}={0,2}|(?!GPU-|MIG-)(?=.*[0-9])(?=.*[a-z])(?=.*[A-Z])[\w-]{40,}"
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALWAYS = ("password", "passwd", "passphrase", "secret", "apikey", "accesskey", "privatekey", "authkey", "authtoken")
_AS_LAST_WORD = _words("auth authorization cookie credential credentials secrets webhook")
_ABOUT_A_SECRET = _words("file path dir env name stdin length prompt url type")
_IN_A_VARIABLE = _words("token key pat dsn webhook jwt bearer salt sas creds pw")
# Language models have tokens, data sets have keys and algorithms have passes, none of them secret.
_ORDINARY_BEFORE = {
    "token": _words(
        "eos bos eot eod pad padding unk sep cls mask stop start end special max min num per first last next new"
        " image video audio think blank placeholder class instance init initializer prefix suffix by to"
    ),
    "key": _words(
        "text input output label target prompt response answer question content image caption json data dataset"
        " column metric sort group primary partition cache model state dict checkpoint config task public split"
    ),
    "pass": _words("forward backward single one two multi first second last per low high band"),
}


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """Whether an option or variable of this name is likely to hold a secret."""
    words = [word.lower() for word in re.findall(_WORD, name)]
    words = words[:-1] if words[-2:] == ["webhook", "url"] else words
    if not words or words[0] in ("no", "ask") or words[-1] in _ABOUT_A_SECRET:
        return False
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    pairs = map(str.__add__, words, words[1:])
    if last in _AS_LAST_WORD or any(word.endswith(_ALWAYS) for word in words) or any(p in _ALWAYS for p in pairs):
        return True
    if last in _ORDINARY_BEFORE:
        return before not in _ORDINARY_BEFORE[last]
    if last == "pwd":
        return name != "PWD"
    return last.endswith("token") and last.removesuffix("token") not in _ORDINARY_BEFORE["token"]


def mask_command(argv: Iterable[str]) -> tuple[str, ...]:
    arguments = tuple(argv)
    if not _has_hint(" ".join(arguments)):
        return arguments
    # A process that has set its own title has its whole command in one argument.
    titled = len(arguments) == 1
    return tuple(_mask(text, before, titled) for before, text in zip(("", *arguments), arguments, strict=False))


def mask_urls(text: str) -> str:
    """Leaves only their hosts, since a webhook's path is its password."""
    return re.sub(_URL, lambda url: f"://{f'{MASK}@' * bool(url[2])}{url[3]}{f'/{MASK}' * bool(url[4])}", text)


def mask_variable(name: str, value: str) -> tuple[str, str]:
    """Stricter than for arguments, since an environment is where secrets are kept."""
    words = [word.lower() for word in re.findall(_WORD, name)]
    marked = any(
        word in _IN_A_VARIABLE and before not in _ORDINARY_BEFORE.get(word, ())
        for before, word in zip(("", *words), words, strict=False)
    )
    secret = is_secret_name(name) or (marked and words[-1] not in _ABOUT_A_SECRET - {"url"})
    if value and (secret or "PRIVATE KEY" in value or re.fullmatch(_RANDOM, value)):
        value = MASK
    return _mask(name, "", True), re.sub(_URL_USER, rf"\1{MASK}", _mask(value, "", True))


def _has_hint(text: str) -> bool:
    return any(map(text.lower().__contains__, _HINTS))


def _mask(argument: str, before: str, titled: bool) -> str:
    after_option = before.startswith("-") and re.fullmatch(_OPTION, before)
    if after_option and is_secret_name(before) and not re.fullmatch(r"(?s)--.*|-[A-Za-z]", argument):
        return MASK
    if before == _NOTIFY or argument.startswith(f"{_NOTIFY}="):
        # A command's arguments may be a login, in any form.
        program, *others = argument.split(None, 1) or [""]
        return mask_urls(program) + f" {MASK}" * bool(others)
    if not _has_hint(argument):
        return argument
    if _NOTIFY in argument:
        start, option, rest = argument.partition(_NOTIFY)
        argument = start + option + mask_urls(rest)
    name, equals, value = argument.partition("=")
    is_script = titled or (after_option and re.fullmatch(_SHELL_SWITCH, before))
    if value and not is_script and re.fullmatch(r"[\w.+-]+", name) and is_secret_name(name):
        return name + equals + MASK
    return re.sub(_SHAPE, MASK, _mask_assignments(re.sub(_URL_PASSWORD, rf"\1{MASK}", argument)))


def _mask_assignments(text: str) -> str:
    pieces, done = [], 0
    for assignment in re.finditer(_ASSIGNMENT, text):
        secret = assignment.start() >= done and is_secret_name(assignment[1] or assignment[2])
        if secret and (value := re.compile(_VALUE).match(text, assignment.end())):
            pieces += [text[done : value.start()], MASK]
            done = value.end()
    return "".join(pieces) + text[done:]
