"""The files in deploy/, through the tools that will read them."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from loadtests.load import unseen
from loadtests.rig import running
from service.launch import free_port
from service.settings import Settings
from tests.support import ROOT, eventually, good, require, stained

DEPLOY, BIN = ROOT / "deploy", Path(sys.executable).parent


def test_alert_rules_pass_their_unit_tests():
    for arguments in ("check config prometheus.yml", "test rules alerts_test.yml"):
        subprocess.run(
            [require("promtool"), *arguments.split()], cwd=DEPLOY / "prometheus", check=True
        )


def test_kubernetes_manifests_are_valid():
    files = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
    subprocess.run([BIN / "kubernetes-validate", "--strict", *files], check=True)


def test_dockerfiles_pass_hadolint():
    subprocess.run([BIN / "hadolint", ROOT / "Dockerfile", DEPLOY / "baked.Dockerfile"], check=True)


def test_settings_in_the_docs_and_deploy_files_are_the_real_ones():
    real = {
        f"GYROSCAN_{name.upper()}"
        for name in [*Settings.model_fields, "trunk_weights", "mqtt_password"]
    }

    def named(files):
        return {name for file in files for name in re.findall(r"GYROSCAN_\w+", file.read_text())}

    assert named([ROOT / "docs" / "settings.md"]) == real
    assert named([*DEPLOY.rglob("*.*"), *ROOT.glob("docs/*.md"), ROOT / "README.md"]) <= real


def test_prometheus_scrapes_the_service_and_every_dashboard_query_has_data(station, tmp_path):
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "200ms"
    config["rule_files"] = [str(DEPLOY / "prometheus" / "alerts.yml")]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{station.port}"]}]
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    panels = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    alerted = set(re.findall(r"gyroscan_\w+", (DEPLOY / "prometheus" / "alerts.yml").read_text()))
    port, frames = free_port(), unseen([good(0), stained(0), b"not an image"])
    command = [
        require("prometheus"),
        f"--config.file={tmp_path / 'config.yml'}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with (
        running(command, port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as api,
    ):
        eventually(lambda: api.get("/-/ready").is_success)

        def has_data(query):
            for frame in [next(frames)] * 2:
                station.client.post("/score?model=flange", content=frame)
            found = api.get("/api/v1/query", params={"query": query}).raise_for_status().json()
            return any(math.isfinite(float(row["value"][1])) for row in found["data"]["result"])

        assert len(queries) > 10
        for query in [*queries, *alerted]:
            eventually(lambda query=query: has_data(query))
