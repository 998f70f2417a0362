"""Reading data sets and serving them in batches."""
