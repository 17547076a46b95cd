"""Finds the examples in a page of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

BLOCK = re.compile(r"^```(python|toml|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Examples(NamedTuple):
    files: dict[str, str]  # the blocks that start with `# file: NAME`
    program: str  # the other Python blocks, as one program
    commands: list[str]  # the lines of console blocks that start with `$`
    configs: list[str]  # the other TOML blocks

    def save_files(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_text(text)


def read(page: Path) -> Examples:
    files, program, commands, configs = {}, "", [], []
    for language, text in BLOCK.findall(page.read_text()):
        if name := re.match(r"# file: (\S+)", text):
            files[name[1]] = text
        elif language == "python":
            program += text
        elif language == "console":
            commands += re.findall(r"^\$ (.*)", text, re.MULTILINE)
        else:
            configs.append(text)
    return Examples(files, program, commands, configs)
