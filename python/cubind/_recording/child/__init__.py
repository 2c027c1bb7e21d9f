"""Runs a PyTorch function on a GPU that is not there, and notes what it asks of it. Importing this patches nothing."""
