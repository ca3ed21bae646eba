"""The `gguf` format: one file for llama.cpp and Ollama, with a Modelfile beside it.

Begin with `format.py`. `architectures.py` and `encoding.py` give the tensors, `vocabulary.py` the tokenizer, and
`modelfile.py` what Ollama needs, whose chat template `turn_table.py` and `go_template.py` translate into Go.
"""
