"""What a person sees and types. Every text from a model, a tool or a user passes through `text.safe`."""
