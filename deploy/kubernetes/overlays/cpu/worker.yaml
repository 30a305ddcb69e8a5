- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {cpu: "8", memory: 16Gi}  # Threads and the KV cache are sized from these.
