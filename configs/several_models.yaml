# Three families behind one API, on one GPU or on a CPU. A request's `model` chooses.
#
#   serve run configs/several_models.yaml

http_options:
  host: 127.0.0.1
  port: 8000

logging_config:
  enable_access_log: false

controller_options:  # These reach Serve's HTTP proxy, and cut its work for each upload.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.middleware
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2000000000"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_max_direct_call_object_size: "1000000"
      grpc_proxy: ""

applications:
  - name: rayscribe
    import_path: deployments.app:build
    args:
      model: auto  # The default, which `whisper-1` means.
      models:
        parakeet:
          model: nvidia/parakeet-tdt-0.6b-v3
        paraformer:  # Starts at its first request, and stops after five idle minutes.
          model: funasr/paraformer-zh
          features: {min_replicas: 0}
          encoder: {min_replicas: 0}
          decoder: {min_replicas: 0}
