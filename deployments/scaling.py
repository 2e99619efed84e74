"""The autoscaling policy of the three stages. Serve's controller runs it, so it imports nothing of ours."""

from typing import Any

from ray.serve.config import AutoscalingContext

BACKLOG = "backlog"


def by_backlog(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve's own count of a stage's requests includes those that only wait for a later stage."""
    if not (context.current_num_replicas and context.config):
        return context.target_num_replicas, {}
    backlog = sum((context.aggregated_metrics or {}).get(BACKLOG, {}).values())
    return max(backlog / context.config.get_target_ongoing_requests(), min(1, context.total_num_requests)), {}
