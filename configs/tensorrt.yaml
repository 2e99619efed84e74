# The TensorRT encoder and the TensorRT-LLM decoder, on one GPU. docs/engines.md says what to install.
#
#   rayscribe build configs/tensorrt.yaml
#   serve run configs/tensorrt.yaml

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
      model: openai/whisper-large-v3-turbo
      encoder_backend: tensorrt
      decoder_backend: tensorrt_llm
      decoder:
        batch_size: 64
