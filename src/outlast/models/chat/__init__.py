"""The text side of a model: its tokenizer, its chat template, and the parsing of what it generates.

Begin with `tokenizer.load_tokenizer`. `template` renders turns, and `response_parser` finds from a template how a reply
ends and where its reasoning lies. `turn_markers` keeps a user's text from being read as the template's own tokens.
"""
