"""Each binding turns its wire format into a call of `Service.perform`, and the outcome back."""
