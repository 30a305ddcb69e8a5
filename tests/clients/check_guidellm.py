"""guidellm's command line, on each route that it can load."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from serving import calling

pytestmark = calling

REQUESTS = 12
OUTPUT_TOKENS = 16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_a_run_has_no_errors(server, route, tmp_path):
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-console-interactive"]
    command += ["--backend", f"kind=openai_http,target={server.url},api_key={server.api_key},request_format={route}"]
    command += ["--data", f"kind=synthetic_text,prompt_tokens=64,output_tokens={OUTPUT_TOKENS}"]
    command += ["--profile", "kind=concurrent,streams=4", "--constraint", f"kind=max_requests,count={REQUESTS}"]
    command += ["--output", "kind=json,path=report.json"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)

    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and not requests["incomplete"]
    assert [request["output_tokens"] for request in requests["successful"]] == [OUTPUT_TOKENS] * REQUESTS
