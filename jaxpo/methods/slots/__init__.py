"""`online`, `offline`, and the standard slots that recipes are made of."""
