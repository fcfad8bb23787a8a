"""The served model, its tokenizer and its chat templates."""
