"""Live transcription: turns are found in a stream, and their words are sent as soon as they are sure."""
