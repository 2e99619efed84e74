# serve run serve_config.yaml
#
# `auto` is chosen for the machine; the comments give its value as CPU / GPU.
# docs/configuration.md explains each setting.

http_options:
  host: 127.0.0.1
  port: 8000

logging_config:
  enable_access_log: false

controller_options:  # These reach Serve's HTTP proxy. They screen request ids, and cut its work for each upload.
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
      model: auto             # openai/whisper-base / openai/whisper-large-v3-turbo. A hub name or a folder.
      device: auto            # cpu / cuda
      precision: auto         # int8 / fp8 or fp16. See docs/configuration.md for other models.
      encoder_backend: torch  # or tensorrt
      decoder_backend: torch  # or tensorrt_llm
      tensor_parallel: 1      # GPUs that each decoder replica is split over
      gpus_per_node: auto     # the fewest on a GPU node of the cluster, or 1
      engine_cache: ~/.cache/rayscribe

      ingress:
        gpu: 0
        min_replicas: auto    # 1 / one for each 5 cores, at most 3
        max_replicas: auto    # the same
        target_ongoing_requests: auto  # 64 / 256
        upscale_delay_s: 10
        downscale_delay_s: 300
        resources: {}

      features:
        gpu: auto             # 0 / 0.02, or 0 on a GPU of up to 32 GB
        batch_size: auto      # 8 / 16
        batch_wait_ms: 0
        min_replicas: auto    # 1 / one for each 4 cores, at most 4
        max_replicas: auto    # the same
        target_ongoing_requests: auto  # two batches
        upscale_delay_s: 10
        downscale_delay_s: 300

      encoder:
        gpu: auto             # 0 / 0.3
        batch_size: auto      # 4 / 16, or 8 on a GPU of up to 32 GB
        batch_wait_ms: 0
        min_replicas: 1
        max_replicas: 1
        target_ongoing_requests: auto  # three batches
        upscale_delay_s: 10
        downscale_delay_s: 300

      decoder:
        gpu: auto             # 0 / 0.6
        batch_size: auto      # 16 / 384, or 64 on a GPU of up to 32 GB, or as many as fit in the GPU fraction
        min_replicas: 1
        max_replicas: 1
        target_ongoing_requests: auto  # one batch
        upscale_delay_s: 10
        downscale_delay_s: 300

      limits:
        upload_mb: 2048
        audio_hours: 8
        windows_per_request: auto  # 16 / 128
        requests: auto        # 128 / 1024, for each Ingress replica. Further ones get a 429.
        streams: auto         # 8 / 128 live sessions, for each Ingress replica
        queued_mb: 3072
        wait_seconds: 900

      models: {}              # Further models. See configs/several_models.yaml.
