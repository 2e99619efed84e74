"""Whisper's decoder on TensorRT-LLM 1.2. Only `executor` and the build command touch the library."""
