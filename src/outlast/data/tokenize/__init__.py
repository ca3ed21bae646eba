"""From parsed rows to examples: token ids with a loss mask, of at most `seq_len` tokens.

Begin with `token_cache.prepare_source`, which tokenizes a source once into this machine's cache. For that, `renderer`
puts conversations through the chat template and finds the replies in the text, and `encoder` makes tokens of it.
`loaded_source.as_examples` then reads the cached tokens as `examples`, which `truncation` fits to `seq_len`.
"""
