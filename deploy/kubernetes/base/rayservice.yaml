# One head pod, which serves no requests, and one worker pod for each replica.
#
# It needs a Secret named foredraft, with the keys auth_token (Ray's) and api_key. It may also have hf_token, for
# gated models, and keys.yaml, for several tenants.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foredraft
spec:
  excludeHeadPodFromServeSvc: true
  upgradeStrategy:
    type: NewCluster  # The incremental strategy shifts only HTTP traffic.
  rayClusterDeletionDelaySeconds: 300  # After an upgrade, the old cluster's streams have this long to end.
  serveService:
    metadata:
      name: foredraft
    spec:
      ports:
        - {name: serve, port: 8000}
        - {name: serve-grpc, port: 9000, appProtocol: kubernetes.io/h2c}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: foredraft  # A generated one would be renamed by each upgrade, and Prometheus needs it too.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: scratch, mountPath: /tmp}

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # Keeps replicas off the head.
        object-store-memory: "268435456"  # Only requests and token ids pass through it.
      template:
        metadata:
          labels: &labels
            app.kubernetes.io/part-of: foredraft
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          terminationGracePeriodSeconds: 60
          containers:
            - name: ray
              image: foredraft
              securityContext: *unprivileged
              env:
                # At Ray's 5, a worker that was cut off for 30 s is declared dead even after its link is back.
                - {name: RAY_health_check_failure_threshold, value: "7"}
              resources:
                requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 10Gi}
                limits: {memory: 4Gi}
              # Declaring any port drops KubeRay's defaults, and only those named serve or serve-* reach the Service.
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
              readinessProbe:
                httpGet: &node-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              # Ray's own health, never a model's: the replica restarts its actors sooner than a new pod could load.
              livenessProbe: &alive
                httpGet: *node-health
                initialDelaySeconds: 60
                timeoutSeconds: 5
                failureThreshold: 12
              volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: scratch, mountPath: /tmp}
                - {name: ray-logs, mountPath: /tmp/ray}  # KubeRay gives the autoscaler the volume of this name.
          volumes:
            - {name: cache, emptyDir: {}}
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
            - {name: scratch, emptyDir: {}}
            - {name: ray-logs, emptyDir: {}}

    workerGroupSpecs:
      - groupName: replica
        replicas: 1
        minReplicas: 1
        maxReplicas: 5  # Above max_replicas, so that a replica's successor can start before it drains.
        rayStartParams:
          num-cpus: "1"  # A replica claims one, so it gets the whole pod. Its threads follow the container's limit.
          # With target_threads set it claims that many, so raise this to match.
          object-store-memory: "268435456"
        template:
          metadata:
            labels: *labels
          spec:
            securityContext: *non-root
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 300
            containers:
              - name: ray
                image: foredraft
                securityContext: *unprivileged
                env:
                  - name: FOREDRAFT_API_KEY
                    valueFrom:
                      secretKeyRef: {name: foredraft, key: api_key}
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: foredraft, key: hf_token, optional: true}
                  # How long Ray drains after SIGTERM: longer than drain_seconds, and within the pod's grace period.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "280"}
                ports:
                  - {name: metrics, containerPort: 8080}
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                # Serve's proxy, which fails this once it drains. KubeRay's own probe would need wget in the image.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                livenessProbe: *alive
                volumeMounts:
                  - {name: cache, mountPath: /cache}
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: scratch, mountPath: /tmp}
                  - {name: ray-logs, mountPath: /tmp/ray}
                  - {name: keys, mountPath: /etc/foredraft, readOnly: true}  # With a subPath it would never be updated.
            initContainers:
              # Ray writes its workers' logs to files. This sidecar shows them to `kubectl logs -c logs`.
              - name: logs
                image: foredraft
                restartPolicy: Always
                securityContext: *unprivileged
                command:
                  - bash
                  - -c
                  - |
                    trap exit TERM
                    shopt -s nullglob
                    declare -A followed
                    while sleep 2; do
                      for file in /tmp/ray/session_latest/logs/worker-*.err; do
                        [[ ${followed[$file]} ]] && continue
                        followed[$file]=1
                        tail -n +1 -F "$file" &
                      done
                    done
                resources:
                  requests: {cpu: 50m, memory: 64Mi}
                  limits: {cpu: 50m, memory: 64Mi}
                volumeMounts:
                  - {name: ray-logs, mountPath: /tmp/ray, readOnly: true}
            volumes:
              - name: cache  # Models and compiled kernels. ../shared-cache keeps them from pod to pod.
                emptyDir: {}
              - name: shared-memory  # Ray's object store, and NCCL's buffers. What is used counts as the pod's memory.
                emptyDir: {medium: Memory, sizeLimit: 4Gi}
              - name: scratch
                emptyDir: {}
              - name: ray-logs
                emptyDir: {}
              - name: keys  # For `api_keys_file: /etc/foredraft/keys.yaml`.
                secret:
                  secretName: foredraft
                  items: [{key: keys.yaml, path: keys.yaml}]
                  optional: true
