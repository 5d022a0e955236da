"""Episodes, and the sampler that makes them."""
