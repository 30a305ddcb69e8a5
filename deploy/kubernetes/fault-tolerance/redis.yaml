apiVersion: v1
kind: Service
metadata:
  name: foredraft-redis
spec:
  selector: {app.kubernetes.io/name: foredraft-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: foredraft-redis
spec:
  serviceName: foredraft-redis
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: foredraft-redis
  template:
    metadata:
      labels: *labels
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-bookworm
          # On disk, since a head that finds Redis empty starts a new cluster, which the workers cannot join.
          command: [redis-server, --dir, /data, --appendonly, "yes", --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH  # Where the probe's redis-cli looks.
              valueFrom:
                secretKeyRef: {name: foredraft, key: redis_password}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 1Gi}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec:
              command: [redis-cli, -e, ping]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
