apiVersion: ray.io/v1
kind: RayService
metadata:
  name: foredraft
spec:
  serveConfigV2: |
    applications:
      - name: foredraft
        route_prefix: /
        import_path: foredraft.cluster.app:build
        args:  # The flags of `foredraft serve`, with underscores.
          target: Qwen/Qwen3-8B
          drafter: Qwen/Qwen3-0.6B
          device: cuda
          one_node: true
          min_replicas: 1
          max_replicas: 4
    http_options:
      host: 0.0.0.0
      port: 8000
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - foredraft.cluster.grpc.services.add_to_server
    logging_config:
      log_level: WARNING
      enable_access_log: false
