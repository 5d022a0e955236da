"""What the user's code is: its source, the values that it reaches, and the files that it reads.

Runs and sweeps both compare this, so that a result from before an edit is never taken for one from after it.
"""
