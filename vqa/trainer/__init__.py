"""Stage two: config, batches, the model, the loop, runs and evaluation."""
