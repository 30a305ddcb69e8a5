"""What the tests read from deploy/kubernetes, without kubectl."""

import json
import re
from pathlib import Path

import yaml

KUBERNETES = Path(__file__).parents[2] / "deploy" / "kubernetes"
OVERLAYS = sorted(path.name for path in (KUBERNETES / "overlays").iterdir())


def read(path: str):
    return yaml.safe_load((KUBERNETES / path).read_text())


def serve_config(overlay: str) -> str:
    """The overlay's `serveConfigV2`."""
    return read(f"overlays/{overlay}/serve-config.yaml")["spec"]["serveConfigV2"]


def queries() -> list[str]:
    """The PromQL of the dashboard and the alerts."""
    dashboard = json.loads((KUBERNETES / "monitoring" / "dashboard.json").read_text())
    return [
        *(target["expr"] for panel in dashboard["panels"] for target in panel["targets"]),
        *(variable["query"] for variable in dashboard["templating"]["list"]),
        *(rule["expr"] for group in read("monitoring/alerts.yaml")["spec"]["groups"] for rule in group["rules"]),
    ]


def metrics_used() -> set[str]:
    """As a scrape names them. All are there once a request has completed with more than one pass of the target."""
    return {name for query in queries() for name in re.findall(r"\bray_\w+", query)}
