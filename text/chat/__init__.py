"""From a conversation to the text of its prompt, by the model's chat template."""
