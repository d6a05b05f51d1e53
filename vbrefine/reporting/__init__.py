"""The HTML report of a result, and its plots as Matplotlib figures."""
