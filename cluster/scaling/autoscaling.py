"""How many replicas the load calls for.

Serve's own policy counts calls, which would take a health watch for work, a call with n choices for one request,
and miss a KV cache that a few long texts have filled. So each replica reports its engine's figures instead.
"""

from typing import TYPE_CHECKING, Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from foredraft.cluster.config import Config

if TYPE_CHECKING:
    from foredraft.cluster.engine.engine import Load

_REPORTS_PER_DELAY = 3
_SHORTEST_REPORT_SECONDS, _LONGEST_REPORT_SECONDS = 0.5, 10.0


def scaling_options(config: Config) -> dict[str, Any]:
    """The options of the deployment that set the number of replicas."""
    if not config.autoscales:
        return {"num_replicas": config.min_replicas}
    delay = min(config.scale_up_seconds, config.scale_down_seconds)
    period = min(max(delay / _REPORTS_PER_DELAY, _SHORTEST_REPORT_SECONDS), _LONGEST_REPORT_SECONDS)
    limits = {
        "requests": config.scale_at_requests or max(config.max_running // 2, 1),
        "kv_share": config.scale_at_kv_share,
    }
    return {
        "autoscaling_config": AutoscalingConfig(
            min_replicas=config.min_replicas,
            max_replicas=config.max_replicas or config.min_replicas,
            upscale_delay_s=config.scale_up_seconds,
            downscale_delay_s=config.scale_down_seconds,
            metrics_interval_s=period,
            look_back_period_s=_REPORTS_PER_DELAY * period,
            policy=AutoscalingPolicy(policy_function=Policy, policy_kwargs=limits),
        )
    }


def report(load: "Load") -> dict[str, float]:
    """The figures that a replica gives the policy.

    Open requests are those that run and those that wait. Pages that only the prefix cache holds are not in use.
    """
    return {"requests": load.open_requests, "kv_share": load.target_pages_used / load.target_pages}


class Policy:
    """Asks for enough replicas that their mean is within both limits. Serve rounds up, bounds and delays that."""

    def __init__(self, requests: float, kv_share: float) -> None:
        self._requests, self._kv_share = requests, kv_share

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        means = context.aggregated_metrics or {}  # By figure and replica, over the look-back period.
        requests, kv_shares = means.get("requests", {}), means.get("kv_share", {})
        needed = max(
            (sum(requests.values()) + context.total_queued_requests) / self._requests,
            sum(kv_shares.values()) / self._kv_share,
        )
        if len(requests) < context.current_num_replicas:  # One that has yet to report may be the busy one.
            needed = max(needed, context.target_num_replicas)
        return needed, {}
