"""Readers for tables in text files, workbooks, Parquet and Stata, including irregular layouts."""
