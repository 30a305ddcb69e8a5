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

applications:
  - name: foredraft
    route_prefix: /
    import_path: foredraft.cluster.app:build
    args:
      target: HuggingFaceTB/SmolLM2-1.7B-Instruct
      drafter: HuggingFaceTB/SmolLM2-135M-Instruct
      min_replicas: 1
      max_model_len: 4096
      served_model_name: local
