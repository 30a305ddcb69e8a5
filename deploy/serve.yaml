# Foredraft on a Ray cluster that you run, with the package installed on every node:
#
#     serve deploy deploy/serve.yaml
#
# On one machine, `foredraft serve` needs none of this.
#
# Ray Serve's gRPC port listens on every interface, whatever the HTTP host. Set these where the nodes start Ray:
#     FOREDRAFT_API_KEY                             require this key on both fronts
#     RAY_worker_niceness=0                         else the models give way to Ray's own processes
#     RAY_SERVE_GRPC_MAX_MESSAGE_SIZE=268435456     else the proxy reads 2 GiB before it refuses a message
#     RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0  saves each call a hop between threads

http_options:
  host: 0.0.0.0
  port: 8000

# Fixed when Serve first starts on the cluster.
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
    # The flags of `foredraft serve`, with underscores. The host and the ports are set above instead.
    args:
      target: HuggingFaceTB/SmolLM2-1.7B-Instruct
      drafter: HuggingFaceTB/SmolLM2-135M-Instruct
      min_replicas: 1  # Each has a target and a drafter of its own. Add max_replicas to autoscale.
