"""The decoder, and its weights in Hugging Face's format."""
