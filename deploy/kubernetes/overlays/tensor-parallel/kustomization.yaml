# Each replica is a pod with three GPUs: two of 40 GB or more share the target, and one is the drafter's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve-config.yaml
  - path: worker.yaml
    target: {kind: RayService}
