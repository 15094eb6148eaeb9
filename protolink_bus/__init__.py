"""A durable runtime for AI agents on NATS."""
