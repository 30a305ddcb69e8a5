# `spec` alone is a rule file for any Prometheus. docs/metrics.md says what to do about each alert.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: foredraft
spec:
  groups:
    - name: foredraft
      rules:
        - alert: ForedraftDown
          # The second half is for a service whose replicas have all gone, and their series with them.
          expr: |
            max by (namespace, application) (ray_foredraft_actor_up{actor="target"}) == 0
            or max by (namespace, application) (last_over_time(ray_foredraft_actor_up{actor="target"}[1h]))
              unless max by (namespace, application) (ray_foredraft_actor_up{actor="target"})
            or absent(last_over_time(ray_foredraft_actor_up[1h]))
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: No replica has a working target, or none is being scraped.
        - alert: ForedraftRequestsFailing
          expr: |
            sum by (namespace, application) (rate(ray_foredraft_requests_total{outcome="failed"}[5m]))
            / sum by (namespace, application) (rate(ray_foredraft_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests fail after they were accepted."
        - alert: ForedraftOverloaded
          expr: sum by (namespace, application) (rate(ray_foredraft_refused_calls_total{reason="overloaded"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Queues are full, and calls are being refused.
        - alert: ForedraftSlowFirstToken
          expr: |
            histogram_quantile(0.95,
              sum by (namespace, application, le) (rate(ray_foredraft_time_to_first_token_seconds_bucket[5m]))) > 10
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One request in twenty waits {{ $value | humanizeDuration }} or more for its first token.
        - alert: ForedraftKVCacheFull
          expr: ray_foredraft_target_pages_used / ray_foredraft_target_pages > 0.9 and ray_foredraft_requests_queued > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Requests wait for KV pages on {{ $labels.replica }}.
        - alert: ForedraftActorRestarting
          expr: increase(ray_foredraft_actor_restarts_total[30m]) > 2
          labels: {severity: warning}
          annotations:
            summary: The {{ $labels.actor }} of {{ $labels.replica }} keeps being restarted.
        - alert: ForedraftDraftsRejected
          expr: |
            sum by (namespace, application) (rate(ray_foredraft_proposals_kept_total{position="1"}[15m]))
            / sum by (namespace, application) (rate(ray_foredraft_proposals_judged_total{position="1"}[15m])) < 0.3
          for: 30m
          labels: {severity: info}
          annotations:
            summary: The target keeps only {{ $value | humanizePercentage }} of first proposals.
