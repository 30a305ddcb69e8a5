"""Between text and token ids: tokenizers, chat templates, stop strings and grammars."""
