"""Tables from CSV and Parquet files, as people save them."""
