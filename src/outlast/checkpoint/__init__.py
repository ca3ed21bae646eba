"""Saving and loading trees of arrays, as JSON plus safetensors files. Nothing is pickled.

Begin with `trees`, which encodes a tree, and `restore`, which decodes it. `arrays`, `classes` and `stateful` handle the
three kinds of value in a tree. `staging` copies the arrays into files in memory, and `pieces` reads any part of an
array back. When to save, and how ranks agree on it, is the business of `outlast.context`.
"""
