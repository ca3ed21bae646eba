"""From a path to rows: `sources` finds the files, `containers` opens each, and a reader for its kind does the rest."""
