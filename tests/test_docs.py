"""Runs the examples of the README and the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import examples
import pytest
from c_helpers import BOARD_TOOLS, need

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if examples.BLOCK.search(page.read_text())]


def idle_examples(found):
    """What a page shows as if it ran, while nothing runs it."""
    running = "\n".join([found.program, *found.commands])
    idle = [f"a config without `# file: NAME`: {config[:30]!r}" for config in found.configs]
    for name in found.files:
        others = "\n".join(text for other, text in found.files.items() if other != name)
        if not re.search(rf"{re.escape(name)}|(from|import) {re.escape(Path(name).stem)}\b", running + others):
            idle.append(f"{name}, which no command, program or other file names")
    return idle + ["the whole page"] * (not running.strip())


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("```python\n# file: a.py\n```\n```console\n$ neuroevo run a.py\n```\n", 0),
        ("```python\n# file: a.py\n```\n```python\nfrom a import b\n```\n", 0),
        ("```python\n# file: a.py\n```\n```python\nprint(1)\n```\n", 1),
        ("```toml\nseed = 1\n```\n```python\nprint(1)\n```\n", 1),
        ("```console\nneuroevo list\n```\n", 1),
    ],
)
def test_idle_examples_are_found(text, count, tmp_path):
    (tmp_path / "page.md").write_text(text)
    assert len(idle_examples(examples.read(tmp_path / "page.md"))) == count


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_every_example_is_run_by_something(page):
    assert idle_examples(examples.read(page)) == []


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != ROOT)) for page in WITH_EXAMPLES],
)
def test_examples_run(page, tmp_path):
    """A block that starts with `# file: NAME` is saved. Python blocks run as one program, then the `$` commands."""
    found = examples.read(page)
    need(*(tool for tool in ("gcc", *BOARD_TOOLS) if any(line.startswith(tool) for line in found.commands)))
    found.save_files(tmp_path)
    (tmp_path / "page.py").write_text(found.program)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if cache := os.environ["NEUROEVO_CACHE"]:  # the command line sets these by itself
        environment |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for command in ["python page.py"] * bool(found.program) + found.commands:
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stderr}"


def test_the_readme_lists_every_page():
    """Its table is also the site's list of pages."""
    listed = re.findall(r"\]\(docs/(\w+\.\w+)\)", (ROOT / "README.md").read_text().partition("\n## Manual\n")[2])
    assert {page.name for page in (ROOT / "docs").iterdir() if page.suffix in (".md", ".ipynb")} == set(listed)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(name, anchor):
        target = page.parent / (name or page.name)
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [link for link in links if is_broken(*link)] == []
