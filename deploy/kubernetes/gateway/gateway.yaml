apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: foredraft
spec:
  gatewayClassName: example
  # Two host names, since a gateway need not let a GRPCRoute and an HTTPRoute share one.
  listeners:
    - name: grpc
      hostname: grpc.foredraft.example.com
      protocol: HTTPS
      port: 443
      tls:
        certificateRefs: [{name: foredraft-grpc-tls}]
    - name: http
      hostname: api.foredraft.example.com
      protocol: HTTPS
      port: 443
      tls:
        certificateRefs: [{name: foredraft-http-tls}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: foredraft
spec:
  parentRefs: [{name: foredraft, sectionName: grpc}]
  rules:
    # Serve's own gRPC service, which needs no key, stays inside.
    - matches:
        - method: {service: foredraft.v1.Decoder}
        - method: {service: grpc.health.v1.Health}
        - method: {service: grpc.reflection.v1alpha.ServerReflection}
      backendRefs: [{name: foredraft, port: 9000}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: foredraft
spec:
  parentRefs: [{name: foredraft, sectionName: http}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs: [{name: foredraft, port: 8000}]
      timeouts: {request: 0s}  # None, as a reply can stream for minutes.
