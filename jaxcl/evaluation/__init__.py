"""Accuracy and diagnostics on the device, and the schedule of evaluations."""
