"""Reading prepared datasets and their schemas, and parsing the cells of CSV files."""
