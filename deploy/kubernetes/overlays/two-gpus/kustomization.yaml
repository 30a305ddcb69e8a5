# Each replica is a pod with two GPUs: one of 80 GB for the target, and one for the drafter.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve-config.yaml
  - path: worker.yaml
    target: {kind: RayService}
