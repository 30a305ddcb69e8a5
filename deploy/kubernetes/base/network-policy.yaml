# Whoever reaches Ray's own ports with its token can run code, so only the cluster's pods and the operator reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: foredraft
spec:
  podSelector: &own-pods
    matchLabels: {app.kubernetes.io/part-of: foredraft}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: *own-pods
    # Clients and gateways: this namespace, and those labelled foredraft-client=true.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {foredraft-client: "true"}
      ports: [{port: 8000}, {port: 9000}]
    # KubeRay's operator deploys through Ray's dashboard.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{port: 8080}]
  egress:
    - to:
        - podSelector: *own-pods
    # DNS, the model hub, and Kubernetes' API for the autoscaler.
    - ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 443}, {port: 6443}, {port: 8443}]
