# For the Prometheus operator, and Grafana's dashboard sidecar, as the kube-prometheus-stack chart installs them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foredraft
labels:
  - pairs:
      release: prometheus  # That chart's Prometheus takes only resources that carry the name of its Helm release.
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: foredraft-dashboard
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
