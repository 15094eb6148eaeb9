"""The inbox: what tasks need from a person."""
