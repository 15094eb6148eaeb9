"""Bridges between the mesh and other protocols."""
