"""All computation, from audio bytes to transcripts. Imports neither Ray nor FastAPI."""
