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
          revision: 31b70e2e869a7173562077fd711b654946d38674  # Commits, so that every pod loads the same weights.
          drafter: HuggingFaceTB/SmolLM2-135M-Instruct
          drafter_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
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
