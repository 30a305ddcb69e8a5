# Keeps Ray's state in Redis, so that the workers serve on while a lost head is replaced.
# It needs the key redis_password in the Secret. In an overlay's kustomization.yaml:  components: [../../fault-tolerance]
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: foredraft
resources:
  - redis.yaml
  - network-policy.yaml
patches:
  - target: {kind: RayService}
    patch: |
      # With no externalStorageNamespace, each cluster gets its own keys, as the two in an upgrade must.
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: foredraft-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: foredraft, key: redis_password}
