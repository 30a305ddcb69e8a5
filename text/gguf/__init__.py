"""What a GGUF file says of its model. Nothing here imports torch or transformers."""
