"""`Run`, and what stands behind it: policy, approvals, budgets, delegation, model calls and state."""
