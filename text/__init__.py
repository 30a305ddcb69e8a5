"""All that needs a model's small files and no tensors: its name and config, its tokenizer, chats and grammars."""
