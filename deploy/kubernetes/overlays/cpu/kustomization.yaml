# Each replica is a pod of CPU cores, which its target and its drafter share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve-config.yaml
  - path: worker.yaml
    target: {kind: RayService}
