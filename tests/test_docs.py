"""Runs the examples of the README and the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|toml|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != ROOT))
        for page in PAGES
        if blocks(page)
    ],
)
def test_examples_run(page, tmp_path):
    """A block that starts with `# file: NAME` is saved. Python blocks run as one program, then the `$` commands."""
    program, commands = "", []
    for language, text in blocks(page):
        if name := re.match(r"# file: (\S+)", text):
            (tmp_path / name[1]).write_text(text)
        elif language == "python":
            program += text
        elif language == "console":
            commands += re.findall(r"^\$ (.*)", text, re.MULTILINE)
    (tmp_path / "page.py").write_text(program)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in ["python page.py", *commands]:
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
