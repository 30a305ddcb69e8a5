# docs/deployment.md, under Sizing, has the sums for memory and storage.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {ephemeral-storage: 15Gi}
    limits: {cpu: "8", memory: 16Gi}  # Threads and the KV cache are sized from these.
