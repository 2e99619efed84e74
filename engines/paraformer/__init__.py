"""FunASR's offline Paraformer: Kaldi features, the SANM encoder, CIF and a one-pass decoder."""
