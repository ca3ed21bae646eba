"""Writes two files from Python's standard library: its source as raw text, and questions about its modules."""

import ast
import json
import sysconfig
import warnings
from pathlib import Path

library, here = Path(sysconfig.get_path("stdlib")), Path(__file__).parent
warnings.simplefilter("ignore")
with (here / "code.jsonl").open("w") as code, (here / "chats.jsonl").open("w") as chats:
    for file in sorted(library.rglob("*.py")):
        if {"site-packages", "dist-packages", "test", "tests", "encodings"}.isdisjoint(file.relative_to(library).parts):
            print(json.dumps({"text": (text := file.read_text(errors="replace"))}), file=code)
            if file.parent == library and (summary := (ast.get_docstring(ast.parse(text)) or "").partition("\n")[0]):
                print(json.dumps({"prompt": f"What is {file.stem}?", "completion": summary}), file=chats)
