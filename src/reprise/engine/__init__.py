"""Requests, the scheduler, sampling, and the step loop that joins them to a model."""
