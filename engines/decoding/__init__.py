"""In-flight batching, for any model that decodes token by token."""
