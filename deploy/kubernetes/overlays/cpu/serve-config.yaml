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
          target: HuggingFaceTB/SmolLM2-1.7B-Instruct
          drafter: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cpu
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
