"""The loop that trains any method, and what it leaves: a folder of checkpoints, logs and a report."""
