"""From rows to the prompts that a model is asked to answer: in evals, in rollouts, in `predict` and once it is served.

Begin with `prompts.prompt_of`, which makes one row's `Prompt`. `rows_to_answer` reads the rows for `predict`, and
`shared_form` finds what `data.format` puts around every prompt, which an export must put there too.
"""
