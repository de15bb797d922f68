"""The other layouts of ragged data: padded batches, marked streams, symbols, time steps."""
