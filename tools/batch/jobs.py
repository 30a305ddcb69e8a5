"""The input file: a request on each line."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.files import numbered_lines, read_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class Job:
    """One line. Its `id` is a digest of what it asks, so a result shows by itself which request it answers."""

    line: int
    id: str
    custom_id: str | None
    route: str = ""
    body: bytes = b""
    fault: str | None = None  # Why it cannot be sent.


def read_jobs(path: Path) -> list[Job]:
    """Every line that is not blank. A file is refused if its results could not be told apart, or none can be sent."""
    jobs = [_read_job(number, text) for number, text in numbered_lines(read_text(path))]
    if not jobs:
        raise ForedraftError(f"{path} holds no requests")
    if all(job.fault for job in jobs):
        raise ForedraftError(f"{path} has no line that can be sent: line {jobs[0].line} {jobs[0].fault}")
    lines: dict[str, int] = {}
    for job in jobs:
        if job.custom_id is not None and (first := lines.setdefault(job.custom_id, job.line)) != job.line:
            raise ForedraftError(f"{path} has the custom_id {job.custom_id!r} twice, on lines {first} and {job.line}")
    return jobs


def _read_job(line: int, text: str) -> Job:
    try:
        request = json.loads(text)
        fault = _fault_of(request)
        if fault is None:
            custom_id, route, body = request["custom_id"], request["url"], json.dumps(request["body"])
            return Job(line, _id_of(custom_id, route, body), custom_id, route, body.encode())
    except json.JSONDecodeError as error:
        request, fault = None, f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        request, fault = None, "has a number that is too long, or is nested too deeply"
    custom_id = request.get("custom_id") if isinstance(request, dict) else None
    return Job(line, _id_of(line, text), custom_id if isinstance(custom_id, str) else None, fault=fault)


def _fault_of(request: Any) -> str | None:
    """What keeps a line from being sent, as the end of a sentence. Its body is for the server to judge."""
    if not isinstance(request, dict):
        return "is not a JSON object"
    if not isinstance(request.get("custom_id"), str):
        return "has no custom_id that is a string"
    if request.get("method", "POST") != "POST":
        return "has a method other than POST"
    if request.get("url") not in ROUTES:
        return f"has no url among {', '.join(ROUTES)}"
    if not isinstance(request.get("body"), dict):
        return "has no body that is a JSON object"
    if request["body"].get("stream"):
        return "sets stream, but a batch has only whole replies"
    return None


def _id_of(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
