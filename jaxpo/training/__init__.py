"""From a batch to new weights: objectives, packing, the forward pass and the optimizer step."""
