"""The manual says what the code does. Its commands and snippets run in test_snippets.py."""

import inspect
import re
import subprocess
import sys
from unittest.mock import patch

import pytest
from helpers import ROOT, command
from training import Setup, Training

import orchestrator
from orchestrator.actors import metrics
from orchestrator.cli.main import main
from orchestrator.control import runner
from orchestrator.engines.plain import Engine


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_the_dag_is_drawn_from_the_real_plan(run):
    training = Training(Setup("plain", 1, model="gpt2", peft="prompt"), seed=0)
    with (
        patch.object(Engine, "is_sharded", True),
        patch.object(runner, "start", wraps=runner.start) as start,
        training.checkpointer(run, keep_last=1) as checkpoints,
    ):
        checkpoints.save(1, export=run / "out")
    steps, lines = start.call_args.args[1].dag.steps, ["flowchart TD"]
    for step in steps:
        kind = "collective" if step.collective else step.thread.value
        lines.append(f'  {step.name}["{step.name}<br>{step.on.value}, {kind}"]')
    lines += [f"  {before} --> {step.name}" for step in steps for before in step.after]
    assert "```mermaid\n{}\n```".format("\n".join(lines)) in page("architecture")


def test_the_reference_has_the_whole_public_surface():
    checkpointer, text = orchestrator.Checkpointer, page("reference")
    public = [name for name in vars(checkpointer) if not name.startswith("_")]
    methods = [name for name in public if callable(getattr(checkpointer, name))]
    names = [f"orchestrator.{name}" for name in orchestrator.__all__] + [f"`{m}(" for m in methods]
    for function in (
        orchestrator.launch,
        orchestrator.list_checkpoints,
        checkpointer,
        *(getattr(checkpointer, m) for m in methods),
    ):
        names += set(inspect.signature(function).parameters) - {"self"}
    assert [name for name in (*public, *names) if name not in text] == []
    for name in (*metrics._GAUGES, *metrics._COUNTERS):
        assert f"`{name}" in page("monitoring")


@pytest.mark.parametrize("name", main.commands)
def test_each_command_has_an_example_and_its_options_are_in_the_reference(name):
    assert f"Example:\n    orchestrator {name} " in command(name, "--help").stdout
    (row,) = re.findall(rf"^\| `orchestrator {name}\b.*", page("reference"), re.MULTILINE)
    options = {
        flag
        for option in main.commands[name].params
        for flag in (*option.opts, *option.secondary_opts)
    }
    assert set(re.findall(r"`(--?[a-z-]+)", row)) == {flag for flag in options if flag[0] == "-"}


def test_help_imports_nothing_heavy():
    blocked = "sys.modules.update(torch=None, ray=None, numpy=None, rich=None, fsspec=None)"
    code = f"import sys; {blocked}; from orchestrator.cli.main import main; main()"
    assert b"consolidate" in subprocess.check_output([sys.executable, "-c", code, "--help"])


def test_troubleshooting_quotes_real_messages():
    folders = [*orchestrator.__path__, *orchestrator.actors.__path__, *orchestrator.cli.__path__]
    source = "".join(file.read_text() for f in folders for file in (ROOT / f).rglob("*.py"))
    source = re.sub(r'"\n *f?"', "", source)
    cells = re.findall(r"^\| (`.+?`) \|", page("troubleshooting"), re.MULTILINE)
    quotes = [quote for cell in cells for quote in cell.split("`")[1::2]]
    assert len(quotes) > 20 and [quote for quote in quotes if quote not in source] == []


def test_links_lead_somewhere():
    for file in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", file.read_text()):
            path = file.parent / target if target else file
            assert path.exists(), (file.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.+)", path.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]
                assert anchor in slugs, file


def test_the_files_that_the_manual_names_exist():
    homes = (ROOT, ROOT / "orchestrator", ROOT / "actors")
    named = re.findall(r"`([a-z_/0-9]+\.py)`", page("architecture") + page("format"))
    assert named and [n for n in named if not any((home / n).exists() for home in homes)] == []
