"""The package as it installs: outside the checkout, with and without its extras."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from helpers import ROOT, contents, listed
from packaging.requirements import Requirement
from test_snippets import BLOCK

pytestmark = [pytest.mark.slow, pytest.mark.ray]

SITE = Path(sysconfig.get_path("purelib"))


def call(*command, **options):
    options["env"] = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeed(*command, **options):
    result = call(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def required_by(requirements, seen):
    for requirement in map(Requirement, requirements):
        name = metadata.distribution(requirement.name).name
        for extra in {"", *requirement.extras} - seen.setdefault(name, set()):
            seen[name].add(extra)
            wanted = map(Requirement, metadata.requires(name) or ())
            applying = [r for r in wanted if not r.marker or r.marker.evaluate({"extra": extra})]
            required_by((str(r).partition(";")[0] for r in applying), seen)
    return seen


class Environment:
    """A virtual environment. Its libraries are links to those of the tests, to spare a download."""

    def __init__(self, home):
        self.bin, self.site = home / "bin", home / SITE.relative_to(sys.prefix)
        succeed(sys.executable, "-m", "venv", "--without-pip", home)
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for name in required_by(project["dependencies"], {}):
            for top in {file.parts[0] for file in metadata.files(name)} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(SITE / top)

    def install(self, what):
        succeed(
            sys.executable,
            "-m",
            "pip",
            "--python",
            self.bin / "python",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            what,
        )
        return self

    def add_extras(self):
        (self.site / "extras.pth").write_text(str(SITE))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    home = tmp_path_factory.mktemp("package")
    clone = home / "clone"
    for name in ("orchestrator", "actors", "cli"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = ("git", "-C", clone, "-c", "user.name=tests", "-c", "user.email=tests@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A release"]):
        succeed(*git, *arguments)
    succeed(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, clone)
    ways = [*home.glob("*.whl"), *home.glob("*.tar.gz"), f"git+file://{clone}"]
    return [Environment(home / f"env-{index}").install(way) for index, way in enumerate(ways)]


def test_a_wheel_an_sdist_and_a_git_url_install_the_same_files(installed):
    wheel, sdist, git = (contents(each.site / "orchestrator") for each in installed)
    assert wheel == sdist == git
    assert {Path("py.typed"), Path("cli/main.py"), Path("actors/rank.py")} < wheel.keys()
    assert not any((installed[0].site / name).exists() for name in ("cli", "actors"))


def test_with_no_extras(installed, run, tmp_path):
    python, command = installed[0].bin / "python", installed[0].bin / "orchestrator"
    (tmp_path / "train.py").write_text(
        "import sys, torch, orchestrator\n"
        "torch.distributed.init_process_group()\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "orchestrator.Checkpointer(sys.argv[1], model).save(5)"
    )
    succeed(command, "run", "--ranks", 2, "train.py", run, cwd=tmp_path)
    for source in (run, *(ROOT / "tests/fixtures/foreign").iterdir()):
        succeed(command, "consolidate", source, tmp_path / f"out-{source.name}")
    (tmp_path / "config.json").write_text("{}")
    for arguments, extra in (
        ((command, "list", "s3://bucket/run"), "s3"),
        ((command, "list", "gs://bucket/run"), "gcs"),
        ((command, "consolidate", run, "out", "--config", "."), "hf"),
        ((python, "-c", "import orchestrator.hf"), "hf"),
    ):
        assert f'pip install ".[{extra}]"' in call(*arguments, cwd=tmp_path).stderr.splitlines()[-1]


def test_the_job_that_the_manual_submits(head, tmp_path):
    _, _, job = BLOCK.search((ROOT / "docs/clusters.md").read_text()).groups()
    job = job.replace("http://127.0.0.1:8265", head.url).replace("/tmp/demo", str(tmp_path))
    submitted = head.call("bash", "-ec", job)
    assert submitted.returncode == 0, submitted.stdout
    assert [each["step"] for each in listed(tmp_path / "run")] == [15, 20]


@pytest.mark.parametrize("resumes", [False, True])
def test_the_main_job_submitted_and_then_from_a_wheel_and_from_git(
    head, installed, distilgpt2, tmp_path, resumes
):
    first = ("prompt_tuning.py", "--model", distilgpt2, "--run", tmp_path / "run", "--steps", 1)
    submitted = head.submit("python", *first)
    assert submitted.returncode == 0, submitted.stdout

    for name in ("cli.py", "actors.py"):  # the user's own
        (tmp_path / name).write_text("raise SystemExit('not this one')")
    shutil.copy(ROOT / "examples/prompt_tuning.py", tmp_path)
    outputs, (wheel, _, git) = [submitted.stdout], installed
    for steps, environment in enumerate((wheel, git) if resumes else (), 2):
        environment.add_extras()
        again = ("prompt_tuning.py", "--model", distilgpt2, "--run", "run", "--steps", steps)
        embedded = call(environment.bin / "python", *again, cwd=tmp_path)
        assert embedded.returncode == 0, embedded.stderr
        outputs.append(embedded.stdout + embedded.stderr)

    for step, output in enumerate(outputs, 1):
        assert re.findall(r"step (\d+): loss", output) == [str(step)]
        assert "PeftModel.from_pretrained loaded" in output
        assert not re.search(r"Warning:|\[transformers\]|it/s", output), output
    assert all(each["bytes"] < 5 << 20 for each in listed(tmp_path / "run"))  # with the tokenizer
    counts = {"total": 16 * 768, "trainable": 16 * 768}
    assert [(e["step"], e["parameters"]) for e in listed(tmp_path / "run")] == [
        (step, counts) for step in ((2, 3) if resumes else (1,))
    ]
