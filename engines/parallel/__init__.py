"""Tensor parallelism: one decoder split over several MPI ranks."""
