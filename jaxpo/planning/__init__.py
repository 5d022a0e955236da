"""`jaxpo plan`: whether a GRPO run fits a machine that is not here."""
