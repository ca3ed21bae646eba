"""From the user's files to examples.

`sources` finds the files, `containers` reads their rows, `shapes` says what a row means, `templates` and `encoding`
turn it into tokens, `preparing` caches those, `examples` cuts them to length, `order` shuffles and mixes, and
`loading` joins it all.
"""

from outlast.training.data.examples import Example, Examples, Row
from outlast.training.data.loading import TrainingData, load_data, load_examples
from outlast.training.data.prompts import Prompt, load_prompts, prompt_tokens
from outlast.training.data.reading import read_rows
from outlast.training.data.sources import file_digest

__all__ = [
    "Example",
    "Examples",
    "Prompt",
    "Row",
    "TrainingData",
    "file_digest",
    "load_data",
    "load_examples",
    "load_prompts",
    "prompt_tokens",
    "read_rows",
]
