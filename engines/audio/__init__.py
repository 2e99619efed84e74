"""From an uploaded file to windows of speech."""

RATE = 16_000
"""Samples a second, everywhere past the audio decoder."""
