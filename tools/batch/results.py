"""A line of the output file, in OpenAI's shape."""

from typing import Any

from foredraft.tools.batch.jobs import Job

Result = dict[str, Any]


def answered(job: Job, status: int, body: Any) -> Result:
    """The server's reply. A refusal is given as `error` too, so that one test finds every line that failed."""
    fields = body if isinstance(body, dict) else {}
    response = {"status_code": status, "request_id": fields.get("id") or job.id, "body": body}
    if status == 200:
        return _result(job, response, None)
    refusal = fields["error"] if isinstance(fields.get("error"), dict) else {}
    message = refusal.get("message") or f"HTTP status {status}"
    return _result(job, response, {"code": refusal.get("code") or f"http_{status}", "message": message})


def unsent(job: Job) -> Result:
    return _result(job, None, {"code": "invalid_line", "message": f"line {job.line} {job.fault}"})


def fingerprint_of(result: Result) -> str | None:
    match result:
        case {"response": {"body": {"system_fingerprint": str(fingerprint)}}}:
            return fingerprint
    return None


def _result(job: Job, response: dict[str, Any] | None, error: dict[str, Any] | None) -> Result:
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
