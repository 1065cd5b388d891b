"""Summaries, the HTML report and the export of a built dataset."""
