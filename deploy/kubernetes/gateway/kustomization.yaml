# An example of TLS at a Gateway API gateway. Put in your gateway class, host names and certificate.
# For Envoy Gateway, apply ../envoy-gateway, which includes this.
#
# A plain Service picks a pod once for each connection, and a gRPC client keeps one connection. A gateway picks for
# each call, so calls also move to the new cluster as soon as an upgrade has switched the Service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foredraft
resources:
  - gateway.yaml
