# What every overlay shares. It has no Serve config, so apply an overlay rather than this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foredraft
resources:
  - rayservice.yaml
  - network-policy.yaml
images:
  - name: foredraft
    newName: registry.example.com/foredraft  # Where you pushed the image of deploy/Dockerfile.
    newTag: 0.2.0
