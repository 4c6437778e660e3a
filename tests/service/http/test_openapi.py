import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support import stained


def test_schemathesis_finds_no_5xx_and_no_undocumented_reply(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,"
    checks += "response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    options = ["--checks", checks, "--max-examples", "40", "--seed", "0"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("route", ["/score", "/mask", "/embed"])
def test_replies_to_real_images_match_the_document(server, route):
    document = server.client.get("/openapi.json").json()
    operation = document["paths"][route]["post"]
    assert set(operation["requestBody"]["content"]) == {
        "application/octet-stream",
        "multipart/form-data",
    }
    assert operation["security"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    reply = server.client.post(
        route.replace("/mask", "/mask?format=json"), content=stained(0)
    ).json()
    jsonschema.validate(reply, schema | {"components": document["components"]})
    assert set(document["components"]["schemas"][schema["$ref"].split("/")[-1]]["required"]) == set(
        reply
    )
