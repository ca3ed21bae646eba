def tidy(prediction, row):
    """One of the two numbers, and nothing else."""
    return float(prediction.strip() in (row["a"], row["b"]))
