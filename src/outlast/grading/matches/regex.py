"""The `{regex: PATTERN}` match."""

import re
from collections.abc import Sequence

from outlast.errors import InputError
from outlast.grading.matches.base import ExactMatch, Reference
from outlast.job.settings.matches import Pattern


class RegexMatch(ExactMatch):
    """Compares what a regular expression picks out of the answer with what it picks out of the reference."""

    def __init__(self, pattern: Pattern, references: Sequence[Reference], key: str) -> None:
        self._pattern = pattern
        super().__init__(references, key)

    def extract(self, text: str) -> str | None:
        """Return the first group that took part in the pattern's first match, or else that whole match."""
        found = re.search(self._pattern.regex, text)
        if not found:
            return None
        groups = [group for group in found.groups() if group is not None]
        picked = groups[0] if groups else found[0]
        return picked.strip()

    def read_reference(self, reference: Reference, key: str) -> str:
        """Return what the pattern picks out of the reference, or the whole reference if the pattern is not in it."""
        found = self.extract(reference.answer)
        if found is None:
            # An answer column often holds only the part that the pattern would pick out of an output.
            return reference.answer.strip()
        if found == "" and reference.answer.strip():
            cause = "the pattern picks an empty text out of the answer, so wrong outputs would match it too"
            raise InputError(f"{reference.place}: {cause}. Fix the row, or the regex in {key}.")
        return found
