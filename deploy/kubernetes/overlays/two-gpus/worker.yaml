# docs/deployment.md, under Sizing, has the sums for memory and storage.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {ephemeral-storage: 70Gi}
    limits: {nvidia.com/gpu: "2", cpu: "8", memory: 48Gi}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
