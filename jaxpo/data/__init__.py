"""Sources, row formats and tokenizers."""
