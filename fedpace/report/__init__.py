"""The report on a run or a study: its verdict, tables, figures and HTML page."""
