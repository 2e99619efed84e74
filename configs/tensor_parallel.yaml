# large-v3 with its decoder split over two GPUs. Features and Encoder share a third.
#
#   serve run configs/tensor_parallel.yaml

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
      device: cuda
      model: openai/whisper-large-v3
      decoder_backend: torch  # or tensorrt_llm
      tensor_parallel: 2
      encoder:
        gpu: 0.9
      decoder:
        gpu: 0.9  # The share of each rank's GPU memory to use. The GPUs are reserved whole.
