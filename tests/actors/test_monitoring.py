"""One real job, seen through `status`, Prometheus and the dashboard, and then stopped."""

import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import requests
import yaml
from helpers import ROOT, command, eventually, free_port, steps_of
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.slow

MONITORING = ROOT / "clusters/monitoring"


@pytest.fixture(scope="module")
def prometheus(head, tmp_path_factory):
    home = shutil.copytree(MONITORING, tmp_path_factory.mktemp("prometheus") / "config")
    config = (home / "prometheus.yaml").read_text().replace("10s", "1s")
    (home / "prometheus.yaml").write_text(config.replace("8080", str(head.metrics_port)))
    (home / "auth_token").write_text(head.token)
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    process = subprocess.Popen(
        ["prometheus", *options, f"--web.listen-address={address}"], cwd=home
    )

    def ask(what, **parameters):
        answer = requests.get(f"http://{address}/api/v1/{what}", parameters, timeout=30).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    yield ask
    process.kill()
    process.wait()


@pytest.fixture(scope="module")
def job(head, prometheus, tmp_path_factory):
    """It has failed once, was restarted, and now waits for rank 1 in the save of step 600."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "hang").touch()
    run = ("orchestrator", "run", "--ranks", 2, "--max-restarts", 1)
    options = ("--no-wait", "--submission-id", "watched")
    head.submit(*run, ROOT / "tests/actors/watched_job.py", folder, options=options)
    eventually(lambda: list(folder.glob("run/step-00000600*/rank-00000-state*")), 150)
    status = ("orchestrator", "status", "--address", head.address)
    eventually(lambda: re.search("snapshot: +step 600", head.call(*status).stdout))
    yield SimpleNamespace(folder=folder, run=str(folder / "run"))
    for fault in ("hang", "sleep"):
        (folder / fault).unlink(missing_ok=True)
    head.call("ray", "job", "stop", "--address", head.url, "watched")


def get(head, path):
    headers = {"Authorization": f"Bearer {head.token}"}
    return requests.get(head.url + path, headers=headers, timeout=30).json()


def test_status_shows_whom_the_save_waits_for(head, job):
    result = head.call("orchestrator", "status", "--json", RAY_ADDRESS=head.address)
    (run,) = json.loads(result.stdout)
    assert (run["run"], run["restarts"], run["devices"]) == (job.run, 1, ["cpu", "cpu"])
    shown = head.call("orchestrator", "status", RAY_ADDRESS=head.address).stdout
    assert re.search("devices: +cpu on ranks 0(, |-)1", shown)
    assert (run["last_commit"]["step"], run["last_commit"]["slowest_rank"]) == (500, 1)
    assert (run["last_snapshot"]["step"], run["steps_at_risk"]) == (600, 100)
    (recovery,) = run["recoveries"]
    assert (recovery["step"], recovery["tier"]) == (300, "memory")
    (call,) = run["in_flight"]
    waiting = {step["name"]: step["waiting_for"] for step in call["steps"] if step["waiting_for"]}
    assert (call["call"], waiting) == ("save(step=600)", {"write_shards": [1]})

    watch = ["orchestrator", "status", "--watch", "--address", head.address]
    with subprocess.Popen(
        watch, env=head.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        lines = (line for line in process.stdout if "running" in line)
        first, second = next(lines), next(lines)
        process.terminate()
    assert re.search(r"write_shards +begin, fingerprint +running .* rank 0 +rank 1 \(on ", first)
    assert first != second


def test_the_timeline_of_a_past_save_shows_the_slow_rank(job):
    spans = json.loads(command("inspect", job.run, "--timeline", "--json").stdout)["timeline"]
    writes = {s["rank"]: s["end"] - s["start"] for s in spans if s["step"] == "write_shards"}
    assert writes[1] >= 0.5 and writes[1] > writes[0]
    drawn = command("inspect", job.run, "--timeline").stdout
    assert re.search(r"write_shards +1 +\| *#{8,}\|.*last, on", drawn)


def test_every_query_of_the_dashboard_and_the_alerts_has_an_answer(prometheus, job):
    def values(query):
        found = prometheus("query", query=query.replace("$run", job.run))["result"]
        return [float(series["value"][1]) for series in found]

    panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
    queries = {panel["title"]: [target["expr"] for target in panel["targets"]] for panel in panels}
    eventually(lambda: values(*queries["Last committed step"]) == [500])
    for query in (query for own in queries.values() for query in own):
        eventually(lambda query=query: any(values(query)), what=query)
    for title in ("Failures in the last day", "Restarts", "Slowest rank of each save"):
        assert values(*queries[title]) == [1], title

    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:  # the job is too young to pass the bounds that are shipped
        bound = ">= 0" if rule["alert"] == "TrainingStuck" else "> 0"  # it is raised below
        assert values(re.sub(r"> \d+$", bound, rule["expr"])), rule["alert"]
    (alert,) = eventually(lambda: prometheus("alerts")["alerts"])
    assert (alert["labels"]["alertname"], alert["labels"]["run"]) == ("SavesFailing", job.run)


def test_each_dag_step_is_a_named_task_with_its_duration_and_failure(head, job):
    tasks = get(head, "/api/v0/tasks?detail=1&limit=1000")["data"]["result"]["result"]
    writes = [task for task in tasks if task["name"].endswith("/write_shards")]
    by_state = {(task["name"].partition("/")[0], task["state"]): task for task in writes}
    done = by_state["step-400", "FINISHED"]
    assert done["end_time_ms"] - done["start_time_ms"] >= 450
    assert re.search("rank 1.*No space left", by_state["step-300", "FAILED"]["error_message"])
    assert ("step-600", "RUNNING") in by_state
    assert not [task for task in tasks if "handle" in task["name"]]


@pytest.mark.release
def test_the_dashboard_in_a_browser(head, job):
    job_id = get(head, "/api/jobs/watched")["job_id"]
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(
            extra_http_headers={"Authorization": f"Bearer {head.token}"},
            viewport={"width": 1400, "height": 1000},
        )
        page.route(lambda url: not url.startswith(head.url), lambda route: route.abort())
        page.goto(f"{head.url}/#/jobs/{job_id}")
        page.get_by_text("Hide finished").click(timeout=60_000)
        page.locator("div:has(> div > [data-testid=progress-bar-segment]) > svg").first.click()
        coordinators = page.get_by_role("row").filter(has_text="watched_job coordinator")
        coordinators.first.locator("svg").first.click()
        for name in ("step-600/write_shards", "step-300/write_shards", "watched_job rank 1"):
            expect(page.get_by_text(name).first).to_be_visible()
        if file := os.environ.get("SCREENSHOT"):  # for docs/images/dashboard.png
            top = page.get_by_text("Ray Core Overview").bounding_box()["y"] - 15
            page.screenshot(path=file, clip={"x": 66, "y": top, "width": 1330, "height": 470})


def test_a_stuck_rank_shows_in_the_status_the_metrics_and_the_alerts(head, prometheus, job):
    (job.folder / "sleep").touch()
    (job.folder / "hang").unlink()
    eventually(lambda: "TrainingStuck" in str(prometheus("alerts")))
    (series,) = prometheus("query", query="ray_orchestrator_stuck_rank")["result"]
    shown = head.call("orchestrator", "status", RAY_ADDRESS=head.address).stdout
    (job.folder / "sleep").unlink()
    assert series["value"][1] == "1"
    assert re.search(
        r"STUCK: .*since step 600.*: rank 1 .*\n +rank 1 (.*\n)+?.*watched_job.py", shown
    )


def test_ray_job_stop_makes_it_save_once_more(head, job):
    (job.folder / "hang").unlink(missing_ok=True)
    head.call("ray", "job", "stop", "--address", head.url, "watched")
    assert steps_of(job.run)[-1] % 100 == 1
    logs = get(head, "/api/jobs/watched/logs")["logs"]
    assert re.search(
        rf"step 400: 1.0 MiB, stall [\d.]+ s, committed after [\d.]+ s, {job.run}/", logs
    )
    assert "restart 1 of 1 after save(step=300) failed at 'write_shards' on rank 1" in logs
    assert head.call("orchestrator", "status").stdout == "no live runs\n"
