def tidy(prediction, row):
    """One of the two numbers, and nothing else."""
    return float(prediction.strip() in (str(row["a"]), str(row["b"])))
