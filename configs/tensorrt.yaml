# The TensorRT encoder and the TensorRT-LLM decoder, on one GPU. docs/engines.md says what to install.
#
#   rayscribe build configs/tensorrt.yaml
#   serve run configs/tensorrt.yaml

http_options:
  host: 127.0.0.1
  port: 8000

logging_config:
  enable_access_log: false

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
