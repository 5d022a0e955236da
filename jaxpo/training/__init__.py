"""Batches, objectives, the train step and the run loop. Nothing here knows which method is running."""
