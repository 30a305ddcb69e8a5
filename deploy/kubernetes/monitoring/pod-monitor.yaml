apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: foredraft
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: foredraft}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization:
        credentials: {name: foredraft, key: auth_token}
