# Whoever writes to Redis can run code on the cluster. Only heads reach it, and the job that clears a deleted cluster's keys.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: foredraft-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: foredraft-redis}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: foredraft}
            matchExpressions: [{key: ray.io/node-type, operator: In, values: [head, redis-cleanup]}]
      ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: foredraft-to-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: foredraft}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: foredraft-redis}
      ports: [{port: 6379}]
