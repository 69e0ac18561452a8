"""CSV, Excel and Parquet files as grids of text."""
