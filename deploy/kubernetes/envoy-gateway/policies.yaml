# By default a call is cut off after 15 s, and a GRPCRoute has no field that says otherwise.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: foredraft
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: GRPCRoute, name: foredraft}
  timeout:
    http: {requestTimeout: 0s}
---
# By default a call is reset if a header's name has an underscore, as the session_id of 0.1.0's clients does.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: foredraft
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: foredraft}
  headers:
    withUnderscoresAction: Allow
