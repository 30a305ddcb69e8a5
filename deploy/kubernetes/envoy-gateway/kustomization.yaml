# ../gateway, with the policies that it needs under Envoy Gateway.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foredraft
resources:
  - ../gateway
  - policies.yaml
