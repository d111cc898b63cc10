"""The report on a run or a study: its statistics, verdict, tables, figures and HTML page."""
