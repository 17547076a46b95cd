"""Messages are written once, with the flags of the command line. In Python they name arguments instead."""

import contextlib
import re
import shlex
from collections.abc import Iterator

_on_command_line = False

WORD = r"""(?:'[^']*'|[^\s,'`]*[^\s,.:;'`)])"""  # as a shell reads it, without the punctuation that follows
# After a flag, these go on with the sentence.
NO_VALUE = r"--|\(|(?:or|and|out|too|does|do|is|has|needs|names|evolved|instead|again|alone)(?![\w/-]|\.\w)"
CLAUSE_ENDS = r"(?=[,.:;)]?$|[,.:;)]\s| (?:or|and|if|with|to|first)\b| \()"
ADVICE = re.compile(
    # Users' text in quotes, and commands that have no call in Python, stay as they are.
    r"""(?<!\w)(?:'[^']*'|"[^"]*")|\b(?:tensorboard|neuroevo (?:run|sweep|eval|export|show|predict))(?:[^.,\n]|\.\S)*"""
    rf"|(?P<aside> \(\w+=[^()]*\))"  # such as "(label= in Python)"
    rf"|\bneuroevo (?P<command>resume|compare)(?: (?P<folder>{WORD}))?(?: --generations (?P<generations>\d+))?"
    rf"|(?<![^\s`(])--(?P<flag>[a-z][\w-]*(?:\.[a-z][\w-]*)?)(?: (?!{NO_VALUE})(?P<value>{WORD}){CLAUSE_ENDS})?"
)
CALLS = {"network": "ne.Network({})", "strategy": "ne.strategy(..., {})"}
PLACEHOLDERS = ("DIR", "FILE", "VALUE", "NAME", "COLUMN", "STEPS", "N")
SWITCHES = ("allow_changes", "regression")


@contextlib.contextmanager
def command_line(is_on: bool = True) -> Iterator[None]:
    """In here, messages keep their flags."""
    global _on_command_line
    before, _on_command_line = _on_command_line, is_on
    try:
        yield
    finally:
        _on_command_line = before


def worded(message: str) -> str:
    """The message for whoever called: in Python, `--network.neuron lif` becomes `ne.Network(neuron='lif')`."""
    if _on_command_line or not ("--" in message or "neuroevo " in message):
        return message
    return ADVICE.sub(_in_python, message)


def _in_python(found: re.Match[str]) -> str:
    if found["command"]:
        more = f", generations={found['generations']}" if found["generations"] else ""
        return f"ne.{found['command']}" + (f"({_literal(found['folder'])}{more})" if found["folder"] else "")
    if not found["flag"]:
        return "" if found["aside"] and found["aside"].endswith(("in Python)", "=True)")) else found[0]
    section, _, name = found["flag"].replace("-", "_").rpartition(".")
    if found["value"] and found["value"] not in PLACEHOLDERS:
        return CALLS.get(section, "{}").format(f"{name}={_literal(found['value'])}")
    return f"{name}=True" if name in SWITCHES else f"`{section}.{name}`" if section in CALLS else f"`{name}`"


def _literal(word: str) -> str:
    if word in PLACEHOLDERS:
        return "..."
    if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", word):
        return word
    return repr(shlex.split(word)[0] if word.startswith("'") else word)
