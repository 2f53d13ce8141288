"""Showing an analysis in a terminal or as a page, and the dashboard's page."""
