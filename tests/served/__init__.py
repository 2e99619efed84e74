"""The tests that start Ray. They run in turn, because each cluster takes 4 to 8 GB."""
