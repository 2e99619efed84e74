"""Parakeet TDT: a FastConformer encoder, and a transducer that predicts tokens and their durations."""
