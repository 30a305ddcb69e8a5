# One model cache for all pods, so that a new replica downloads nothing. It needs storage that many nodes can mount.
# In an overlay's kustomization.yaml:  components: [../../shared-cache]
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: foredraft
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value:
          name: cache
          persistentVolumeClaim: {claimName: foredraft-cache}
