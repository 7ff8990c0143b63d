"""Runs the manual's code blocks, page by page. A block that starts with `# NAME.py` is a file."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"(<!-- not run.*\n)?```(python|sh)\n((?s:.*?))```")


def blocks(page):
    found = BLOCK.findall((ROOT / page).read_text())
    return [(language, code) for is_exempt, language, code in found if not is_exempt]


def pages():
    for page in sorted(ROOT.glob("docs/*.md")):
        if code := "".join(code for _, code in blocks(page)):
            starts_ray = re.search(r"orchestrator run|launch\(|\bray\b|examples/", code)
            yield pytest.param(page.name, marks=[pytest.mark.ray] if starts_ray else [])


@pytest.mark.parametrize("page", [*pages()])
def test_a_pages_snippets_run(page, tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    for language, code in blocks(f"docs/{page}"):
        code = code.replace("/tmp/demo", str(tmp_path / "demo"))
        if name := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / name[1]).write_text(code)
        else:
            shell = ["bash", "-e"] if language == "sh" else [sys.executable]
            subprocess.run([*shell, "-c", code], cwd=tmp_path, check=True)
    assert any((tmp_path / "demo").iterdir())
